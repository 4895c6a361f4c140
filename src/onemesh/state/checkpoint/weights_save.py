"""Write a model as ordinary safetensors. Each file has one writer."""

import contextlib
import itertools
import json
import os
import re
import secrets
from collections.abc import Hashable, Iterator
from typing import Any

import torch
import xxhash
from torch import nn

from onemesh._torch.local_parts import local
from onemesh._torch.module_state import plain_names
from onemesh._util.wording import some
from onemesh.errors import CheckpointError, Error, InvalidArgumentError
from onemesh.job.comm.group import Job
from onemesh.state.checkpoint import frozen, members, ownership, strict_json, tensor_io, weight_files
from onemesh.state.checkpoint.faults import agree, on_main, shared_place, warn
from onemesh.state.checkpoint.shards import Shards
from onemesh.state.checkpoint.values import dtype_name
from onemesh.state.checkpoint.weight_files import INDEX, NOTE, SINGLE
from onemesh.state.storage.place import Place

_KIND = "run.save_weights"
_SHARD = re.compile(r"model-[0-9]{5}-of-[0-9]{5}(\.[0-9a-f]{8})?\.safetensors")
_SHARDS = ".shards"
_UNFINISHED = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial")


def save_weights(
    job: Job,
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    trainable_only: bool = False,
    max_file_size: int = 5 * 10**9,
) -> None:
    """Write one file if `path` ends in `.safetensors`, else a Hugging Face folder with an index."""
    target = shared_place(job, _KIND, path)
    plans: list[_Plan] = []

    def plan() -> int:
        plans.append(_Plan(job, model, target, trainable_only, max_file_size))
        return xxhash.xxh3_64_intdigest(ascii(ownership.outline(plans[0].tensors)).encode())

    if len(set(agree(job, _KIND, plan))) > 1:
        raise ownership.disagreement(job, _KIND, ownership.outline(plans[0].tensors))
    planned = plans[0]
    spare_older(job, _KIND, model, [target / SINGLE, target / INDEX] if planned.is_folder else [target])
    if trainable_only:
        planned.note["fingerprints"] = frozen.fingerprints(job, _KIND, planned.left_out)
    agree(job, _KIND, planned.lay_out)
    try:
        token, names = on_main(job, _KIND, planned.begin)
        shards = Shards(job, _KIND, planned.tensors, planned.hidden(planned.single + _SHARDS, token))
        written = agree(job, _KIND, lambda: planned.write(token, names, shards))
        on_main(job, _KIND, lambda: planned.commit(token, names))
    except Exception:
        if job.rank == 0:
            planned.sweep()
        raise
    if not_finite := [key for keys in written for key in keys]:
        warn(job, f"{target} has weights that are not finite: {some(not_finite)}")


def spare_older(job: Job, kind: str, model: nn.Module, files: list[Place]) -> None:
    """Raise if weights with NaN would replace any of these files. An infinity may be by design."""

    def mine() -> list[str]:
        return [
            name for name, each in model.named_parameters() if not each.is_meta and local(each).isnan().any()
        ]

    older = on_main(job, kind, lambda: next((file for file in files if file.is_a("file")), None))
    if older and (names := list(dict.fromkeys(name for each in agree(job, kind, mine) for name in each))):
        raise CheckpointError(
            f"{kind} would replace {older} by weights that hold NaN: {some(names)}",
            hint="nothing was written; to keep these too, save them under another name",
        )


class _Plan:
    def __init__(self, job: Job, model: nn.Module, target: Place, trainable_only: bool, limit: int) -> None:
        if target.suffix in weight_files.PICKLES:
            raise InvalidArgumentError(
                f"{target.name} is named like a pickle, but onemesh writes safetensors",
                hint="end the name in .safetensors, or name a folder",
            )
        if not isinstance(limit, int) or limit < 1:
            raise InvalidArgumentError(f"max_file_size must be a number of bytes, but is {limit!r}")
        self.job, self.is_folder = job, target.suffix != ".safetensors"
        self.folder = target if self.is_folder else target.parent
        self.single = SINGLE if self.is_folder else target.name
        self.tensors, self.note, self.left_out = _select(job, model, trainable_only)
        self.config = _config(model) if self.is_folder and not trainable_only else None
        shards: list[dict[str, Any]] = [{}]
        size = 0
        for key, tensor in self.tensors.items():
            nbytes = tensor.numel() * tensor.dtype.itemsize
            if self.is_folder and shards[-1] and size + nbytes > limit:
                shards.append({})
                size = 0
            shards[-1][key] = tensor.dtype, tensor.shape
            size += nbytes
        self._shards = shards

    def lay_out(self) -> None:
        """Make each file's header, once the note is complete."""
        metadata = {"format": "pt", NOTE: json.dumps(self.note)}
        self.layouts = [tensor_io.header(shard, metadata) for shard in self._shards]

    def begin(self) -> tuple[str, list[str]]:
        """The random part of the hidden names, and the files' own names, which spare the old weights."""
        if self.folder.is_a("file") or (self.folder / self.single).is_a("folder"):
            raise InvalidArgumentError(
                f"cannot write {self.folder / self.single}: a file or folder is in the way"
            )
        self.folder.make_folder()
        self.sweep()
        count, token, there = len(self.layouts), secrets.token_hex(4), self.folder.listing()
        if count == 1:
            return token, [self.single]
        if SINGLE in there and not _is_ours(self.folder / SINGLE):
            raise CheckpointError(
                f"{self.folder / SINGLE} would hide the new weights, and onemesh did not write it",
                hint="move it away, or save to another folder",
            )
        names = [f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
        if any(name in there for name in names):
            names = [name.replace(".safetensors", f".{token}.safetensors") for name in names]
        return token, names

    def write(self, token: str, names: list[str], shards: Shards) -> list[str]:
        """Write this rank's files, and return the keys of the weights in them that are not finite."""
        not_finite: dict[str, None] = {}
        # Far apart, so that they are on different machines.
        mine = [at for at in range(len(names)) if at * self.job.size // len(names) == self.job.rank]
        for at in mine:
            header, offsets, size = self.layouts[at]

            def chunks(header: bytes = header, keys: Any = offsets) -> Iterator[bytes | memoryview]:
                yield header
                for key in keys:
                    for chunk, memory in shards.chunks(key):
                        yield memory
                        if isinstance(self.tensors[key], nn.Parameter) and not tensor_io.is_finite(chunk):
                            not_finite[key] = None

            self._draft(names[at], token).write(chunks, size)
        return list(not_finite)

    def commit(self, token: str, names: list[str]) -> None:
        """Give the files their names. At every moment the folder holds either the old weights or the new."""
        for name in names:
            self._publish(name, token)
        self.folder.sync_folder()
        if self.is_folder:
            layouts = zip(names, self.layouts, strict=True)
            places = {key: name for name, (_, keys, _) in layouts for key in keys}
            total = sum(size - len(header) for header, _, size in self.layouts)
            index = {"metadata": {"total_size": total}, "weight_map": places}
            if self.config is not None:
                self._spare_config()
            for name, text in (
                ("config.json", self.config),
                (INDEX, json.dumps(index, indent=2, sort_keys=True)),
            ):
                if text is not None:
                    self._draft(name, token).write_small(text.encode())
                    self._publish(name, token)
            self.folder.sync_folder()
            old = [name for name in self.folder.listing() if name == SINGLE or _SHARD.fullmatch(name)]
            self.folder.delete([name for name in old if name not in names and _is_ours(self.folder / name)])
            self.folder.sync_folder()
        self.sweep()

    def _spare_config(self) -> None:
        """A config.json that is no model's, such as a logger's, stays under the first free number."""
        there = self.folder.listing()
        if "config.json" in there:
            data = (self.folder / "config.json").read_small(strict_json.MAX_BYTES)
            if b'"architectures"' not in data:
                names = (f"config.{number}.json" for number in itertools.count(1))
                (self.folder / next(name for name in names if name not in there)).write_small(data)

    def sweep(self) -> None:
        """Delete the hidden files of saves to the same place, also of one that failed or was killed."""
        with contextlib.suppress(OSError, Error):
            for found in filter(None, map(_UNFINISHED.fullmatch, self.folder.listing())):
                in_folder = found[1] in (INDEX, "config.json") or _SHARD.fullmatch(found[1])
                if found[1] == self.single + _SHARDS:
                    Shards.discard(self.folder / found[0])
                elif found[1] == self.single or (self.is_folder and in_folder):
                    self.folder.delete([found[0]])

    def hidden(self, name: str, token: str) -> Place:
        return self.folder / f".{name}.{token}.partial"

    def _draft(self, name: str, token: str) -> Place:
        return self.folder / name if self.folder.appears_whole else self.hidden(name, token)

    def _publish(self, name: str, token: str) -> None:
        if not self.folder.appears_whole:
            self.hidden(name, token).move(self.folder / name)


def _select(
    job: Job, model: nn.Module, trainable_only: bool
) -> tuple[dict[str, torch.Tensor], Any, dict[str, torch.Tensor]]:
    """The tensors to write, each once, the note of those that are not written, and the frozen ones."""
    found = members.module_state(model)
    # A model may have a child called `module`, so only a wrapper's prefix is dropped.
    wrapped = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    state = dict(zip(plain_names([*found] if wrapped else [*found, ""]), found.values(), strict=False))
    left_out = {key: state.pop(key) for key in members.frozen_keys(state)} if trainable_only else {}
    # `from_pretrained` ties these keys to the others, so these are the ones to drop.
    followers = (
        getattr(model, "all_tied_weights_keys", None) or getattr(model, "_tied_weights_keys", None) or ()
    )
    firsts: dict[Hashable, str] = {}
    tied = {}
    for key in sorted(state, key=lambda key: key in followers):
        tensor = state[key]
        if not isinstance(tensor, torch.Tensor) or dtype_name(tensor.dtype) not in tensor_io.CODES:
            what = tensor.dtype if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            raise CheckpointError(
                f"cannot save {key!r}: safetensors has no {what}", hint="`run.save` stores it"
            )
        ownership.check_storable(job, tensor, key)
        if (first := firsts.setdefault(members.identity(tensor), key)) != key:
            tied[key] = first
    note = {"tied": tied, "left_out": list(left_out)}
    return {key: value for key, value in state.items() if key not in tied}, note, left_out


def _config(model: nn.Module) -> str | None:
    """The config.json of a transformers model, without which `from_pretrained` cannot build it."""
    inner: Any = next((each for each in model.modules() if hasattr(type(each), "save_pretrained")), None)
    # Not for a PEFT model, which passes its base's config on but has other keys than that describes.
    if not (hasattr(model, "config") and hasattr(type(inner), "config_class")):
        return None
    config: Any = model.config
    if not hasattr(config, "to_json_string"):
        return None
    fields = json.loads(config.to_json_string())
    fields["architectures"] = [type(inner).__name__.removeprefix("FSDP")]
    # `from_pretrained` casts to this, and the config's own may date from before a `model.to(dtype)`.
    for dtype in [parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()][:1]:
        fields["torch_dtype" if "torch_dtype" in fields else "dtype"] = dtype_name(dtype)
    return json.dumps(fields, indent=2, sort_keys=True) + "\n"


def _is_ours(path: Place) -> bool:
    try:
        return NOTE in (weight_files.read_header(path)[0].get("__metadata__") or {})
    except CheckpointError:
        return False
