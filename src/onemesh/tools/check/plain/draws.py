"""Give one rank the random numbers that the several drew for the same rows, and hold the others still."""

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

from onemesh._torch import autograd, composites
from onemesh._torch.patches import Original, Patches
from onemesh._util.callsite import user_frame
from onemesh._util.seeds import key
from onemesh.tools.check.plain import samples
from onemesh.tools.check.plain.trace import RECORD, State, fetch, line, store

_KERNELS = (
    "normal_ uniform_ random_ random_.from random_.to bernoulli_.float bernoulli_.Tensor exponential_ "  # noqa: SIM905
    "geometric_ cauchy_ log_normal_ multinomial poisson binomial _standard_gamma _sample_dirichlet "
    "randperm.generator_out normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor".split()
)
_NUMPY = "rand randn random random_sample randint normal uniform beta binomial choice permutation".split()  # noqa: SIM905
_PYTHON = "random uniform randint randrange gauss betavariate choice".split()  # noqa: SIM905
_SHARED = {id(inspect.unwrap(function).__self__) for function in (np.random.rand, random.random)}
_DROPOUT = {
    **{
        f"{kind}dropout{end}": "p"
        for kind in ("", "feature_", "alpha_", "feature_alpha_")
        for end in ("", "_")
    },
    **{
        f"{kind}.{form}": "dropout"
        for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")
        for form in ("input", "data")
    },
    "scaled_dot_product_attention": "dropout_p",
}


class Draws:
    """Draws count from a loader's first batch on, or without loaders, from the optimizer's making."""

    def __init__(self, state: State) -> None:
        self._state, self._synced = state, False
        self._generators: list[tuple[Any, bytes]] = []
        self._counts: Counter[object] = Counter()
        self._kept: dict[str, torch.Tensor] = {}
        self._theirs: list[dict[str, torch.Tensor]] | None = None

    def install(self, patches: Patches) -> None:
        patches.kernels({name: functools.partial(self._kernel, name) for name in _KERNELS}, ["CPU", "CUDA"])
        for holder, names in ((np.random, _NUMPY), (random, _PYTHON)):
            for name in names:
                patches.wrap(holder, name, functools.partial(self._host, holder, name))
        for name, argument in _DROPOUT.items():
            composites.change_argument(patches, name, argument, self._no_dropout)
        patches.wrap(torch, "manual_seed", self._seeded)
        patches.wrap(F, "batch_norm", self._batch_norm)
        patches.wrap(nn.SyncBatchNorm, "forward", self._synced_batch_norm)

    def watch_generators(self) -> None:
        """Generators that a script makes for NumPy or `random` cannot be replayed, only seen to move."""
        kinds = (np.random.Generator, np.random.RandomState, random.Random)
        found = [one for one in gc.get_objects() if type(one) in kinds and id(one) not in _SHARED]
        self._generators = [(one, pickle.dumps(one)) for one in found]

    def end_step(self) -> None:
        if any(pickle.dumps(generator) != before for generator, before in self._generators):
            self._state.trace.see("own generator")
        if self._kept:
            store(self._kept, self._state.plan.path(self._state.rank, self._state.number, "draws"))
        self._counts, self._kept, self._theirs = Counter(), {}, None

    def _seeded(self, original: Original, seed: Any) -> Any:
        if not self._state.hidden and not self._state.number:
            self._state.trace.seen["seed"] = {"where": line(), "value": int(seed)}
        return original(seed)

    def _no_dropout(self, rate: float, rows: torch.Tensor) -> float:
        state = self._state
        if rate and "dropout" not in state.trace.seen and rows.requires_grad:
            with state:  # what this rank's mask would have begun with
                state.trace.see("dropout", mark=samples.mark(torch.rand(4, device=rows.device)))
        return 0.0

    def _batch_norm(self, original: Original, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Normalise each row by itself, which keeps the sizes of the values as training does."""
        names = ("running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
        given = dict(zip(names, args, strict=False)) | kwargs
        if not given.get("training"):
            return original(input, *args, **kwargs)
        if not self._synced and torch.is_grad_enabled():
            self._state.trace.see("batch norm")
        elif not self._synced and self._state.current is not None:  # as `update_bn` does for averaged weights
            self._state.trace.see("statistics", loader=self._state.current.loader)
        weight, bias = (t if t is None else t.to(input.dtype) for t in map(given.get, ("weight", "bias")))
        return F.group_norm(input, 1, weight, bias, given.get("eps", 1e-5))

    def _synced_batch_norm(self, original: Original, module: Any, input: torch.Tensor) -> Any:
        self._synced = True
        try:
            return nn.BatchNorm1d.forward(module, input)
        finally:
            self._synced = False

    def _place(self, *what: object) -> str | None:
        """A name for this draw that is alike in all runs; None for one that does not count."""
        state = self._state
        begun = state.current is not None or (not state.trace.loaders and "optimizer" in state.trace.seen)
        if state.hidden or not begun or autograd.in_backward():
            return None
        place = (line(1), *what)
        self._counts[place] += 1
        return repr((*place, self._counts[place]))

    def _kernel(self, name: str, original: Original, *args: Any, **kwargs: Any) -> Any:
        shuffles = name.startswith("randperm")
        numbers = [arg for arg in args[1:] if isinstance(arg, int | float)]
        place = self._place(name, *numbers)
        with self._state:
            result = original(*args, **kwargs)
            if place is None or type(result) is not torch.Tensor or result.requires_grad:
                return result
            own = any(isinstance(arg, torch.Generator) for arg in (*args, *kwargs.values()))
            self._note(place, result, shuffles, own)
            # One number may steer the step, so all ranks get the same. With no loader it may pick a row.
            if result.numel() == 1 and not shuffles and self._state.current is not None:
                seeded = torch.Generator(result.device).manual_seed(key(self._state.number, place))
                at = next((at for at, arg in enumerate(args) if isinstance(arg, torch.Generator)), len(args))
                by_name = {"generator": seeded} if at == len(args) else {}
                rest = () if by_name else (seeded, *args[at + 1 :])
                result = original(*args[:at], *rest, **kwargs | by_name)
            self._match(place, result, shuffles)
            return result

    def _host(self, holder: Any, name: str, original: Original, *args: Any, **kwargs: Any) -> Any:
        place = self._place(name) if self._state.current is not None and line(1) is not None else None
        result = original(*args, **kwargs)
        if place is None:
            return result
        with self._state:
            if not isinstance(result, np.ndarray):
                seed = key(self._state.number, place) % 2**32
                seeded = random.Random(seed) if holder is random else np.random.RandomState(seed)
                self._match(place, torch.zeros((), device="cpu"), False)
                return getattr(seeded, name)(*args, **kwargs)
            if result.dtype.kind in "bif":
                shuffles = name == "permutation" and isinstance(args[0], int)
                self._note(place, torch.from_numpy(result), shuffles, True)
                self._match(place, torch.from_numpy(result), shuffles)
        return result

    def _note(self, place: str, values: torch.Tensor, shuffles: bool, own: bool) -> None:
        if self._state.current is None:
            return
        self._state.current.draws, frame = True, user_frame()
        caller = f"{frame.f_code.co_name} {type(frame.f_locals.get('self')).__name__}" if frame else ""
        _, counts = values.flatten()[:64].double().unique(return_counts=True)
        shares = (counts / counts.sum()).tolist()
        bits = -sum(count * math.log2(share) for count, share in zip(counts.tolist(), shares, strict=True))
        self._state.step.draws[place] = {
            "where": line(),
            "mark": samples.mark(values),
            "shape": list(values.shape),
            "bits": 20 * len(counts) if values.is_floating_point() and len(counts) > 2 else bits,
            "shuffles": shuffles,
            "own": own,  # its generator is not torch's default
            "masks": bool(re.search("drop|stochastic_?depth", caller, re.I)),
            "pass": self._state.trace.passes.index(self._state.current),
        }

    def _match(self, place: str, mine: torch.Tensor, shuffles: bool) -> None:
        state = self._state
        if state.plan.records:
            self._kept[place] = mine.to("cpu", copy=True)
            return
        if self._theirs is None:
            ranks = range(state.plan.ranks)
            self._theirs = [fetch(state.plan.path(r, state.number, "draws", label=RECORD)) for r in ranks]
        parts = [theirs[place] for theirs in self._theirs if place in theirs]
        if state.plan.in_turn:
            head, _, count = place[:-1].rpartition(" ")
            turn, rank = divmod(int(count) - 1, state.plan.ranks)
            each = sum(name.startswith(head) for name in self._theirs[0])
            regular = each == len(state.recorded[0].steps[state.number].backwards)
            parts = [
                part
                for part in [self._theirs[rank].get(f"{head} {turn + 1})")]
                if regular and part is not None
            ]
        if not _fill(mine, parts, shuffles) and state.step.unmatched is None:
            why = "the random numbers that are drawn here cannot be matched with the ranks' rows"
            state.step.unmatched = {"where": line(), "why": why}


def _fill(mine: torch.Tensor, parts: list[torch.Tensor], shuffles: bool) -> bool:
    """Set `mine` from the ranks' draws: side by side if they are their rows', or to the one that all made."""
    if not parts or any(part.dim() != mine.dim() for part in parts):
        return False
    if all(part.shape == mine.shape for part in parts):
        mine.copy_(parts[0])
        return all(torch.equal(part, parts[0]) for part in parts)
    for dim, size in enumerate(mine.shape):
        sizes = [part.shape[dim] for part in parts]
        if sum(sizes) == size and all(
            a <= b for p in parts for a, b in zip(p.shape, mine.shape, strict=True)
        ):
            start = 0
            for block, part in zip(mine.split(sizes, dim), parts, strict=True):
                block[tuple(map(slice, part.shape))].copy_(part + start if shuffles else part)
                start += part.shape[dim]
            return True
    return False
