"""Load ordinary safetensors into a model; each rank reads only the slices that it holds."""

import os
import re
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import nn

from onemesh._torch import compiler
from onemesh._util.wording import listing
from onemesh.errors import CheckpointError
from onemesh.job.comm.group import Job
from onemesh.state.checkpoint import adapter_files, frozen, transformers_keys, weight_files
from onemesh.state.checkpoint.all_ranks import AllRanks
from onemesh.state.checkpoint.load_planner import LoadPlanner, ModuleLoad, key_differences, match_keys
from onemesh.state.checkpoint.tensor_io import Reader, Stored
from onemesh.state.ema.average import follow_load
from onemesh.state.storage.files import Place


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
    ranks = AllRanks(job, "run.load_weights")
    root = ranks.resolve(path)
    load = ranks.run(lambda: _WeightsLoad(model, root, job.device, strict, cast))
    if load.weights.left_out:
        frozen.warn_of_other_base(ranks, root, frozen.changed(ranks, load.planner.left_out)[0])
    ranks.run(load.apply)
    return load.passed_over


class _WeightsLoad:
    """Weights that fit a model. Making it is the dry run, and raises if they do not."""

    def __init__(self, model: nn.Module, path: Place, device: torch.device, strict: bool, cast: bool) -> None:
        self._module = module = ModuleLoad(model)
        self.weights = weights = weight_files.read(path)
        readings = [(model, {key: key for key in module.state}), *adapter_files.halves(model, module.state)]
        options = (_match(*each, weights) for each in readings)
        model, wanted, saved, matched = max(options, key=lambda option: len(option.matched))
        tensors = {key: name for key, name in matched.items() if isinstance(module.state[key], torch.Tensor)}
        names = {key: name for key, name in tensors.items() if name in saved}
        left_out = {key: weights.fingerprints.get(name) for key, name in tensors.items() if name not in saved}

        used = {saved[name] for name in names.values()}
        # A Hugging Face model lists the leftovers that its published files hold, such as attention masks.
        harmless = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
        unused = (key for key, stored in saved.items() if stored not in used)
        self.passed_over = LoadedWeights(
            [key for key in module.missing(matched) if key in wanted],
            [key for key in unused if not any(re.search(pattern, key) for pattern in harmless)],
        )
        lines = key_differences("the model", *self.passed_over) if strict or not names else []
        hints = ["`strict=False` passes over keys that only one side has"] if lines and names else []
        if not cast and any(saved[name].dtype != module.state[key].dtype for key, name in names.items()):
            hints.append("`cast=True` converts between floating-point dtypes")
        if scales := adapter_files.other_scales(model, path):
            hints.append(
                "give the LoraConfig these values, or name the .safetensors file to keep the model's"
            )
        with Reader(weights.folder) as reader:
            self.planner = LoadPlanner(reader, saved, device, cast=cast)
            module.plan(self.planner, "", names, left_out)
        if lines := [*lines, *scales, *self.planner.differences]:
            hint = "; ".join(["nothing was loaded", *hints])
            raise CheckpointError(listing(f"{path} does not fit the model", lines), hint=hint)

    def apply(self) -> None:
        self.planner.dry_run = False
        with self.planner.reader:
            self._module.apply(self.planner)
        follow_load([self._module.module])


class _Match(NamedTuple):
    model: nn.Module  # the one whose files these are taken for
    wanted: Collection[str]  # its keys in the live state dict
    saved: dict[str, Stored]
    matched: dict[str, str]  # for each live key, the saved one


def _match(model: nn.Module, names: dict[str, str], weights: weight_files.Weights) -> _Match:
    """Pair a file's keys with live ones, each of which `model` knows by its entry in `names`."""
    wanted, prefix = dict.fromkeys(names.values(), True), getattr(model, "base_model_prefix", "")

    def pair(saved: dict[str, Stored]) -> _Match:
        found = match_keys(saved | dict.fromkeys(weights.left_out), wanted, prefix)
        return _Match(model, names, saved, {key: found[name] for key, name in names.items() if name in found})

    plain = pair(weights.tensors)
    if len(plain.matched) == len(names):
        return plain
    plain_keys = dict.fromkeys((name.removeprefix("_orig_mod.") for name in wanted), True)
    translated = pair(transformers_keys.translate(compiler.unwrap(model), weights.tensors, plain_keys))
    return translated if len(translated.matched) > len(plain.matched) else plain
