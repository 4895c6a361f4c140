"""Load ordinary safetensors into a model; each rank reads only the slices that it holds."""

import functools
import os
import re
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from onemesh._torch import compiler
from onemesh._util.wording import listing
from onemesh.errors import CheckpointError
from onemesh.job.comm.group import Job
from onemesh.state.checkpoint import adapter_files, fitting, frozen, members, transformers_keys, weight_files
from onemesh.state.checkpoint.faults import agree, shared_place
from onemesh.state.checkpoint.pieces import Stored
from onemesh.state.checkpoint.tensor_io import Reader
from onemesh.state.ema.average import follow_load
from onemesh.state.ema.layouts import assign
from onemesh.state.storage.place import Place

_KIND = "run.load_weights"


class LoadedWeights(NamedTuple):
    """The keys that `load_weights(strict=False)` passed over.

    Attributes:
        missing_keys: In the model, but not in the file.
        unexpected_keys: In the file, but not in the model.
    """

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_weights(
    job: Job, model: nn.Module, path: str | os.PathLike[str], *, strict: bool = True, cast: bool = False
) -> LoadedWeights:
    """Overwrite the model's weights, once all ranks have found that those at `path` fit."""
    root = shared_place(job, _KIND, path)
    fits: list[_Fit] = []
    agree(job, _KIND, lambda: fits.append(_Fit(model, root, strict, cast)))
    if fits[0].weights.left_out:
        frozen.warn_of_other_base(job, root, frozen.changed(job, _KIND, fits[0].left_out)[0])
    agree(job, _KIND, lambda: fits[0].load(job.device))
    return fits[0].passed_over


class _Match(NamedTuple):
    model: nn.Module
    wanted: Collection[str]
    saved: dict[str, Stored]
    matched: dict[str, str]  # for each live key, the saved one


def _match(model: nn.Module, names: dict[str, str], weights: weight_files.Weights) -> _Match:
    """Pair a file's keys with live ones, each of which `model` knows by its entry in `names`."""
    wanted, prefix = dict.fromkeys(names.values(), True), getattr(model, "base_model_prefix", "")

    def pair(saved: dict[str, Stored]) -> _Match:
        found = fitting.match_keys(saved | dict.fromkeys(weights.left_out), wanted, prefix)
        return _Match(model, names, saved, {key: found[name] for key, name in names.items() if name in found})

    plain = pair(weights.tensors)
    if len(plain.matched) == len(names):
        return plain
    plain_keys = dict.fromkeys((name.removeprefix("_orig_mod.") for name in wanted), True)
    translated = pair(transformers_keys.translate(compiler.unwrap(model), weights.tensors, plain_keys))
    return translated if len(translated.matched) > len(plain.matched) else plain


def _fill(reader: Reader, tensor: torch.Tensor, stored: Stored) -> None:
    if not (isinstance(stored, transformers_keys.Computed) and stored.make):
        reader.fill(tensor, stored)
        return

    def read(source: Stored) -> torch.Tensor:
        values = torch.empty(source.shape, dtype=source.dtype, device="cpu")
        reader.fill(values, source)
        return values

    assign(tensor, stored.make(read))


class _Fit:
    def __init__(self, model: nn.Module, path: Place, strict: bool, cast: bool) -> None:
        self.live = live = fitting.LiveModule(model)
        self.weights = weights = weight_files.read(path)
        whole = _match(model, {key: key for key in live.state}, weights)
        options = [whole, *(_match(*half, weights) for half in adapter_files.halves(model, live.state))]
        model, wanted, saved, matched = max(options, key=lambda option: len(option.matched))
        self.tensors = {
            key: saved[name]
            for key, name in matched.items()
            if name in saved and isinstance(live.state[key], torch.Tensor)
        }
        self.left_out = {
            key: (live.state[key], weights.fingerprints.get(name))
            for key, name in matched.items()
            if name not in saved and isinstance(live.state[key], torch.Tensor)
        }
        used = {id(stored) for stored in self.tensors.values()}
        # A Hugging Face model lists the leftovers that its published files hold, such as attention masks.
        harmless = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
        unexpected = [
            key
            for key, stored in saved.items()
            if id(stored) not in used and not any(re.search(pattern, key) for pattern in harmless)
        ]
        self.passed_over = LoadedWeights([key for key in live.missing(matched) if key in wanted], unexpected)
        lines = fitting.key_differences("the model", *self.passed_over) if strict or not self.tensors else []
        hints = ["`strict=False` passes over keys that only one side has"] if lines and self.tensors else []
        for key, stored in self.tensors.items():
            lines += fitting.difference(key, stored, live.state[key], cast=cast)
        if not cast and any(stored.dtype != live.state[key].dtype for key, stored in self.tensors.items()):
            hints.append("`cast=True` converts between floating-point dtypes")
        if scales := adapter_files.other_scales(model, path):
            lines += scales
            hints.append(
                "give the LoraConfig these values, or name the .safetensors file to keep the model's"
            )
        lines += [*self._broken_ties(), *live.left_on_meta(self.tensors)]
        if lines:
            hint = "; ".join(["nothing was loaded", *hints])
            raise CheckpointError(listing(f"{path} does not fit the model", lines), hint=hint)

    def load(self, device: torch.device) -> None:
        with Reader(self.weights.folder) as reader:
            self.live.load(self.tensors, {}, functools.partial(_fill, reader), device)
        follow_load([self.live.module])

    def _broken_ties(self) -> Iterator[str]:
        firsts: dict[Hashable, str] = {}
        for key, stored in self.tensors.items():
            first = firsts.setdefault(members.identity(self.live.state[key]), key)
            other = self.tensors[first]
            if other is not stored and self._checksums(other) != self._checksums(stored):
                yield f"{key!r} and {first!r} are tied here, but differ in the file"

    def _checksums(self, stored: Stored) -> list[list[str]]:
        with Reader(self.weights.folder) as reader:
            return [
                reader.checksums(each.file, [(each.offset, stored.nbytes(each))]) for each in stored.pieces
            ]
