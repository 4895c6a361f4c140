"""Write a model as ordinary safetensors. At every moment the folder holds the old weights or the new.

Each file has one writer. Shards reach it through the storage: each rank first writes its own, as for a
checkpoint. That takes no collective on weights, so an upload that fails can start over, and no rank holds
more than a slab of another's.
"""

import contextlib
import itertools
import json
import os
import re
import secrets
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from onemesh._torch import local_parts
from onemesh._torch.module_state import plain_names
from onemesh._util import seeds
from onemesh._util.wording import some
from onemesh.errors import CheckpointError, Error, InvalidArgumentError
from onemesh.job.comm.group import Job
from onemesh.state.checkpoint import (
    frozen,
    members,
    save_planner,
    strict_json,
    tensor_io,
    version_2,
    weight_files,
)
from onemesh.state.checkpoint.all_ranks import AllRanks
from onemesh.state.checkpoint.save import not_finite_message
from onemesh.state.checkpoint.save_planner import nbytes
from onemesh.state.checkpoint.tensor_io import Stored, dtype_name
from onemesh.state.checkpoint.weight_files import INDEX, NOTE, SINGLE
from onemesh.state.storage.files import HIDDEN_NAME, Place
from onemesh.tensor.sharded import Sharded

_CONFIG = "config.json"
_NUMBERED = re.compile(r"model-[0-9]{5}-of-[0-9]{5}(\.[0-9a-f]{8})?\.safetensors")


def save_weights(
    job: Job,
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    trainable_only: bool = False,
    max_file_size: int = 5 * 10**9,
) -> None:
    """Write one file if `path` ends in `.safetensors`, else a Hugging Face folder with an index."""
    ranks = AllRanks(job, "run.save_weights")
    target = ranks.resolve(path)
    save, differs = ranks.compare(
        lambda: _WeightsSave(job, model, target, trainable_only, max_file_size),
        lambda save: {0: seeds.key(save_planner.outline(save.tensors))},
    )
    if differs:
        raise save_planner.disagreement(ranks, save_planner.outline(save.tensors))
    refuse_nan_over(ranks, model, [target / SINGLE, target / INDEX] if save.is_folder else [target])
    if trainable_only:
        save.note["fingerprints"] = frozen.fingerprints(ranks, save.left_out)
    try:
        token, names = ranks.on_main(save.begin)
        scratch = save.scratch.hidden(token)
        shards = _write_shards(ranks, save.tensors, scratch)
        not_finite = ranks.union(lambda: save.write(job, token, names, scratch, shards))
        ranks.on_main(lambda: save.commit(token, names))
    except Exception:
        if job.rank == 0:
            save.clear_leftovers()
        raise
    if not_finite:
        ranks.warn(not_finite_message(target, not_finite))


def refuse_nan_over(ranks: AllRanks, model: nn.Module, files: list[Place]) -> None:
    """Raise if weights with NaN would replace any of these files. An infinity may be by design."""

    def with_nan() -> Iterator[str]:
        for name, each in model.named_parameters():
            if not each.is_meta and local_parts.local(each).isnan().any():
                yield name

    older = ranks.on_main(lambda: next((file for file in files if file.is_file()), None))
    if older and (names := ranks.union(with_nan)):
        raise CheckpointError(
            f"{ranks.kind} would replace {older} by weights that hold NaN: {some(names)}",
            hint="nothing was written; to keep these too, save them under another name",
        )


class _WeightsSave:
    """What goes into which file. Rank 0 calls `begin` and `commit`, and between them all ranks `write`.

    Attributes:
        tensors: The weights to write, each once.
        left_out: Under `trainable_only`, the frozen ones.
        note: For each file's metadata: the keys that are tied or left out.
        scratch: With a hidden name, the folder for the ranks' shards.
    """

    def __init__(self, job: Job, model: nn.Module, target: Place, trainable_only: bool, limit: int) -> None:
        if target.suffix in weight_files.PICKLES:
            raise InvalidArgumentError(
                f"{target.name} is named like a pickle, but onemesh writes safetensors",
                hint="end the name in .safetensors, or name a folder",
            )
        if not isinstance(limit, int) or limit < 1:
            raise InvalidArgumentError(f"max_file_size must be a number of bytes, but is {limit!r}")
        self.is_folder = target.suffix != ".safetensors"
        self._folder, self._single = (target, SINGLE) if self.is_folder else (target.parent, target.name)
        self.scratch = self._folder / f"{self._single}.shards"
        found = members.module_state(model)
        # A model may have a child called `module`, so only a wrapper's prefix is dropped.
        wrapped = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
        state = dict(zip(plain_names([*found] if wrapped else [*found, ""]), found.values(), strict=False))
        self.left_out = frozen.pop(state) if trainable_only else {}
        tied = _tied_keys(job, model, state)
        self.tensors = {key: tensor for key, tensor in state.items() if key not in tied}
        self.note: dict[str, Any] = {"tied": tied, "left_out": list(self.left_out)}
        self._config = _config(model) if self.is_folder and not trainable_only else None
        self._files: list[list[str]] = [[]]  # the keys in each
        self._sizes, filled = {key: nbytes(tensor) for key, tensor in self.tensors.items()}, 0
        for key, size in self._sizes.items():
            if self.is_folder and self._files[-1] and filled + size > limit:
                self._files.append([])
                filled = 0
            self._files[-1].append(key)
            filled += size

    def begin(self) -> tuple[str, list[str]]:
        """Return the random part of the hidden names, and names for the files that spare the old weights."""
        folder, count, token = self._folder, len(self._files), secrets.token_hex(4)
        if folder.is_file() or (folder / self._single).is_dir():
            raise InvalidArgumentError(
                f"cannot write {folder / self._single}: a file or folder is in the way"
            )
        folder.mkdir()
        self.clear_leftovers()
        if count == 1:
            return token, [self._single]
        there = folder.listdir()
        if SINGLE in there and not _is_ours(folder / SINGLE):
            raise CheckpointError(
                f"{folder / SINGLE} would hide the new weights, and onemesh did not write it",
                hint="move it away, or save to another folder",
            )
        names = [f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
        if any(name in there for name in names):
            names = [name.replace(".safetensors", f".{token}.safetensors") for name in names]
        return token, names

    def write(
        self, job: Job, token: str, names: list[str], scratch: Place, shards: Mapping[str, Stored]
    ) -> list[str]:
        """Write this rank's files, and return the keys of the weights in them that are not finite."""
        metadata, not_finite = {"format": "pt", NOTE: json.dumps(self.note)}, dict[str, None]()

        def slabs(key: str) -> Iterator[torch.Tensor]:
            if key in shards:
                with tensor_io.Reader(scratch) as reader:
                    yield from reader.slabs(shards[key])
            elif self._sizes[key]:
                yield local_parts.local(self.tensors[key]).detach()

        def write_file(name: str, keys: list[str]) -> None:
            shapes = {key: (self.tensors[key].dtype, self.tensors[key].shape) for key in keys}
            header, offsets, size = tensor_io.header(shapes, metadata)

            def chunks() -> Iterator[bytes | memoryview]:
                yield header
                for key in offsets:
                    for chunk, memory in itertools.chain.from_iterable(map(tensor_io.chunks, slabs(key))):
                        yield memory
                        if isinstance(self.tensors[key], nn.Parameter) and not tensor_io.is_finite(chunk):
                            not_finite[key] = None

            (self._folder / name).draft(token).write(chunks, size)

        for index, name in enumerate(names):
            # The writers are far apart, so that they are on different machines.
            if index * job.size // len(names) == job.rank:
                write_file(name, self._files[index])
        return list(not_finite)

    def commit(self, token: str, names: list[str]) -> None:
        """Publish the files, then the index that names them, and only then delete the old weights."""
        folder = self._folder
        for file in (folder / name for name in names):
            file.publish(file.draft(token))
        folder.sync_folder()
        if self.is_folder:
            if self._config is not None:
                _back_up_other_config(folder)
                (folder / _CONFIG).overwrite(self._config.encode())
            places = {key: name for name, keys in zip(names, self._files, strict=True) for key in keys}
            index = {"metadata": {"total_size": sum(self._sizes.values())}, "weight_map": places}
            (folder / INDEX).overwrite(json.dumps(index, indent=2, sort_keys=True).encode())
            folder.sync_folder()
            old = [name for name in folder.listdir() if name == SINGLE or _NUMBERED.fullmatch(name)]
            folder.delete([name for name in old if name not in names and _is_ours(folder / name)])
            folder.sync_folder()
        self.clear_leftovers()

    def clear_leftovers(self) -> None:
        """Delete the hidden files of saves to the same place, also of one that failed or was killed."""
        with contextlib.suppress(OSError, Error):
            for found in filter(None, map(HIDDEN_NAME.fullmatch, self._folder.listdir())):
                in_folder = found[1] in (INDEX, _CONFIG) or _NUMBERED.fullmatch(found[1])
                if found[1] == self.scratch.name:
                    scratch = self._folder / found[0]
                    scratch.delete(scratch.listdir())
                    scratch.rmdir()
                elif found[1] == self._single or (self.is_folder and in_folder):
                    self._folder.delete([found[0]])


def _write_shards(ranks: AllRanks, tensors: Mapping[str, torch.Tensor], scratch: Place) -> dict[str, Stored]:
    """Write under `scratch` those tensors that a file's writer does not hold, and return them by key."""
    job = ranks.job
    if job.size == 1:
        for tensor in tensors.values():
            local_parts.before_read(tensor)
    # Small ones too: statistics that differ by rank are rank 0's, whoever writes them in the end.
    keys = sorted(
        key
        for key, tensor in tensors.items()
        if type(tensor) is Sharded
        or (job.size > 1 and (isinstance(tensor, DTensor) or nbytes(tensor) <= tensor_io.SMALL))
    )
    if not keys:
        return {}
    numbered = {str(number): tensors[key] for number, key in enumerate(keys)}  # a key may hold an `@`

    def write() -> version_2.Written:
        file = version_2.DataFile(numbered, save_planner.my_parts(job, numbered))
        scratch.mkdir()
        return file.write(scratch / version_2.data_name(job.rank))

    written = job.collect(ranks.run(write), ranks.kind)
    document = ranks.on_main(lambda: version_2.join(version_2.describe(numbered), written))
    return dict(zip(keys, version_2.CatalogV2(scratch, document).tensors.values(), strict=True))


def _tied_keys(job: Job, model: nn.Module, state: Mapping[str, Any]) -> dict[str, str]:
    """For each key that need not be written, the key that it is tied to. Refuses what cannot be written."""
    # `from_pretrained` ties these keys to the others, so these are the ones to drop.
    followers = getattr(model, "all_tied_weights_keys", None) or getattr(model, "_tied_weights_keys", None)
    firsts: dict[Hashable, str] = {}
    tied = {}
    for key in sorted(state, key=lambda key: key in (followers or ())):
        tensor = state[key]
        if not isinstance(tensor, torch.Tensor) or dtype_name(tensor.dtype) not in tensor_io.CODES:
            what = tensor.dtype if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            raise CheckpointError(
                f"cannot save {key!r}: safetensors has no {what}", hint="`run.save` stores it"
            )
        save_planner.require_storable(job, tensor, key)
        if (first := firsts.setdefault(members.identity(tensor), key)) != key:
            tied[key] = first
    return tied


def _config(model: nn.Module) -> str | None:
    """The config.json of a transformers model, without which `from_pretrained` cannot build it."""
    inner: Any = next((each for each in model.modules() if hasattr(type(each), "save_pretrained")), None)
    config: Any = getattr(model, "config", None)
    # Not for a PEFT model, which passes its base's config on but has other keys than that describes.
    if not (hasattr(type(inner), "config_class") and hasattr(config, "to_json_string")):
        return None
    fields = json.loads(config.to_json_string())
    fields["architectures"] = [type(inner).__name__.removeprefix("FSDP")]
    # `from_pretrained` casts to this, and the config's own may date from before a `model.to(dtype)`.
    if dtype := next((each.dtype for each in model.parameters() if each.is_floating_point()), None):
        fields["torch_dtype" if "torch_dtype" in fields else "dtype"] = dtype_name(dtype)
    return json.dumps(fields, indent=2, sort_keys=True) + "\n"


def _back_up_other_config(folder: Place) -> None:
    """A config.json that is no model's, such as a logger's, stays under the first free number."""
    there = folder.listdir()
    if _CONFIG in there:
        data = (folder / _CONFIG).read_bytes(strict_json.MAX_BYTES)
        if b'"architectures"' not in data:
            names = (f"config.{number}.json" for number in itertools.count(1))
            (folder / next(name for name in names if name not in there)).write_bytes(data)


def _is_ours(path: Place) -> bool:
    try:
        return NOTE in (weight_files.read_header(path)[0].get("__metadata__") or {})
    except CheckpointError:
        return False
