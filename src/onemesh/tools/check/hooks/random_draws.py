"""Give one rank the random numbers that the several drew for the same rows, and turn dropout off."""

import functools
import gc
import inspect
import math
import pickle
import random
import re
from collections import Counter
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from onemesh._torch import autograd, operators
from onemesh._torch.patches import Original
from onemesh._util.callsite import Owner, user_frame
from onemesh._util.seeds import key
from onemesh.tools.check.hooks.samples import checksum
from onemesh.tools.check.probe import Probe, call_site, fetch, store
from onemesh.tools.check.trace import Draw

_KERNELS = (
    "normal_ uniform_ random_ random_.from random_.to bernoulli_.float bernoulli_.Tensor exponential_ "  # noqa: SIM905
    "geometric_ cauchy_ log_normal_ multinomial poisson binomial _standard_gamma _sample_dirichlet "
    "randperm.generator_out normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor".split()
)
_NUMPY = "rand randn random random_sample randint normal uniform beta binomial choice permutation".split()  # noqa: SIM905
_PYTHON = "random uniform randint randrange gauss betavariate choice".split()  # noqa: SIM905
_SHARED = {id(inspect.unwrap(function).__self__) for function in (np.random.rand, random.random)}
# The operators that drop values out, each with the name of its rate.
_DROPOUT = {"scaled_dot_product_attention": "dropout_p"}
_DROPOUT |= {
    f"{a}{b}dropout{end}": "p" for a in ("", "feature_") for b in ("", "alpha_") for end in ("", "_")
}
for _rnn in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _DROPOUT |= {f"{_rnn}.input": "dropout", f"{_rnn}.data": "dropout"}


class Draws:
    """Draws count from a loader's first batch on, or without loaders, from the optimizer's making."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._in_sync_batch_norm = probe, False
        self._generators: list[tuple[Any, bytes]] = []
        self._counts: Counter[str] = Counter()
        self._kept: dict[str, torch.Tensor] = {}
        self._theirs: list[dict[str, torch.Tensor]] = []  # by rank, this step's

    def install(self) -> None:
        """Each row gets the random numbers on one rank that it got on its own, also those drawn in C++."""
        patches = self._probe.patches
        patches.kernels({name: functools.partial(self._kernel, name) for name in _KERNELS}, ["CPU", "CUDA"])
        for generator, names in ((np.random, _NUMPY), (random, _PYTHON)):
            for name in names:
                patches.wrap(generator, name, functools.partial(self._on_host, generator, name))
        for name, argument in _DROPOUT.items():
            operators.change_argument(patches, name, argument, self._no_dropout)
        patches.wrap(torch, "manual_seed", self._seed)
        patches.wrap(F, "batch_norm", self._batch_norm)
        patches.wrap(nn.SyncBatchNorm, "forward", self._sync_batch_norm)
        self._probe.on_step_end.append(self._end_step)
        if self._probe.plan.reference:
            self._probe.on_first_batch.append(self._watch_generators)

    def _watch_generators(self) -> None:
        """Generators that a script makes for NumPy or `random` cannot be replayed, only seen to move."""
        kinds = (np.random.Generator, np.random.RandomState, random.Random)
        found = [one for one in gc.get_objects() if type(one) in kinds and id(one) not in _SHARED]
        self._generators = [(one, pickle.dumps(one)) for one in found]

    def _end_step(self) -> None:
        probe = self._probe
        if any(pickle.dumps(generator) != before for generator, before in self._generators):
            probe.see("own generator")
        if self._kept:
            store(self._kept, probe.plan.path(probe.rank, probe.number, "draws"))
        self._counts, self._kept, self._theirs = Counter(), {}, []

    def _seed(self, original: Original, seed: Any) -> Any:
        """A finding about ranks that draw alike names the line that gave them one seed."""
        if not self._probe.paused and not self._probe.number:
            self._probe.trace.seeds.append((str(int(seed)), call_site()))
        return original(seed)

    def _no_dropout(self, rate: float, rows: torch.Tensor) -> float:
        probe = self._probe
        if rate and "dropout" not in probe.trace.seen and rows.requires_grad:
            with probe.paused:  # what this rank's mask would have begun with
                probe.see("dropout", checksum(torch.rand(4, device=rows.device)))
        return 0.0

    def _batch_norm(self, original: Original, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Statistics of a batch would hide all other differences, so each row is normalised by itself."""
        names = ("running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
        probe, given = self._probe, dict(zip(names, args, strict=False)) | kwargs
        if not given.get("training"):
            return original(input, *args, **kwargs)
        if not self._in_sync_batch_norm and torch.is_grad_enabled():
            probe.see("batch norm")
        elif not self._in_sync_batch_norm and probe.current is not None:  # as in `update_bn`
            probe.see("running statistics", probe.current.loader)
        weight, bias = (t if t is None else t.to(input.dtype) for t in map(given.get, ("weight", "bias")))
        return F.group_norm(input, 1, weight, bias, given.get("eps", 1e-5))

    def _sync_batch_norm(self, original: Original, module: Any, input: torch.Tensor) -> Any:
        """It too normalises each row by itself, but earns no finding."""
        self._in_sync_batch_norm = True
        try:
            return nn.BatchNorm1d.forward(module, input)
        finally:
            self._in_sync_batch_norm = False

    def _name(self, *what: object) -> str | None:
        """A name for this draw that is the same in all runs; None for one that does not count."""
        probe = self._probe
        begun = probe.current is not None or (not probe.trace.loaders and "optimizer" in probe.trace.seen)
        if probe.paused or not begun or autograd.in_backward():
            return None
        site = repr((call_site(Owner.PACKAGE), *what))
        self._counts[site] += 1
        return f"{site} {self._counts[site]}"

    def _kernel(self, operator: str, original: Original, *args: Any, **kwargs: Any) -> Any:
        permutes = operator.startswith("randperm")
        name = self._name(operator, *(arg for arg in args[1:] if isinstance(arg, int | float)))
        with self._probe.paused:
            result = original(*args, **kwargs)
            if name is None or type(result) is not torch.Tensor or result.requires_grad:
                return result
            own = any(isinstance(arg, torch.Generator) for arg in (*args, *kwargs.values()))
            self._note(name, result, permutes, own)
            # One number may steer the step, so all ranks get the same. With no loader it may pick a row.
            if result.numel() == 1 and not permutes and self._probe.current is not None:
                seeded = torch.Generator(result.device).manual_seed(key(self._probe.number, name))
                if any(isinstance(arg, torch.Generator) for arg in args):
                    args = tuple(seeded if isinstance(arg, torch.Generator) else arg for arg in args)
                else:
                    kwargs["generator"] = seeded
                result = original(*args, **kwargs)
            self._keep_or_replay(name, result, permutes)
            return result

    def _on_host(self, generator: Any, function: str, original: Original, *args: Any, **kwargs: Any) -> Any:
        """NumPy's and Python's draws in the loop are given to the one rank too."""
        counts = self._probe.current is not None and call_site(Owner.PACKAGE) is not None
        name, result = self._name(function) if counts else None, original(*args, **kwargs)
        if name is None:
            return result
        with self._probe.paused:
            if not isinstance(result, np.ndarray):
                seed = key(self._probe.number, name) % 2**32
                seeded = random.Random(seed) if generator is random else np.random.RandomState(seed)
                self._keep_or_replay(name, torch.zeros((), device="cpu"), False)
                return getattr(seeded, function)(*args, **kwargs)
            if result.dtype.kind in "bif":
                permutes = function == "permutation" and isinstance(args[0], int)
                self._note(name, torch.from_numpy(result), permutes, True)
                self._keep_or_replay(name, torch.from_numpy(result), permutes)
        return result

    def _note(self, name: str, values: torch.Tensor, permutes: bool, own: bool) -> None:
        if (during := self._probe.current) is None:
            return
        during.draws, frame = True, user_frame()
        caller = f"{frame.f_code.co_name} {type(frame.f_locals.get('self')).__name__}" if frame else ""
        is_mask = bool(re.search("drop|stochastic_?depth", caller, re.I))
        counts = values.flatten()[:64].double().unique(return_counts=True)[1].tolist()
        bits = -sum(count * math.log2(count / sum(counts)) for count in counts)
        bits = 20 * len(counts) if values.is_floating_point() and len(counts) > 2 else bits
        draw = Draw(call_site(), during, checksum(values), list(values.shape), bits, permutes, is_mask, own)
        self._probe.step.draws[name] = draw

    def _keep_or_replay(self, name: str, mine: torch.Tensor, permutes: bool) -> None:
        probe, reference = self._probe, self._probe.plan.reference
        if reference is None:
            self._kept[name] = mine.to("cpu", copy=True)
            return
        if not self._theirs:
            self._theirs = [fetch(reference.path(r, probe.number, "draws")) for r in range(reference.ranks)]
        ranks = self._theirs
        if probe.plan.in_turn:  # each draw is then one rank's, if they make one for each backward call
            site, _, count = name.rpartition(" ")
            turn, rank = divmod(int(count) - 1, reference.ranks)
            each, step = sum(other.startswith(site) for other in ranks[0]), probe.recorded_step
            name, ranks = f"{site} {turn + 1}", [ranks[rank]] if step and each == len(step.backwards) else []
        if not _fill(mine, [theirs[name] for theirs in ranks if name in theirs], permutes):
            probe.step.unmatched_draws.append(call_site())


def _fill(mine: torch.Tensor, parts: list[torch.Tensor], permutes: bool) -> bool:
    """Set `mine` from the ranks' draws: side by side if they are their rows', or to the one that all made."""
    if not parts or any(part.dim() != mine.dim() for part in parts):
        return False
    if all(part.shape == mine.shape for part in parts):
        mine.copy_(parts[0])
        return all(torch.equal(part, parts[0]) for part in parts)
    fits = all(a <= b for part in parts for a, b in zip(part.shape, mine.shape, strict=True))
    for dim, size in enumerate(mine.shape):
        sizes = [part.shape[dim] for part in parts]
        if sum(sizes) == size and fits:
            start = 0
            for block, part in zip(mine.split(sizes, dim), parts, strict=True):
                block[tuple(map(slice, part.shape))].copy_(part + start if permutes else part)
                start += part.shape[dim]
            return True
    return False
