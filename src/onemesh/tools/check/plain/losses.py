"""Watch how a script makes its loss, and which figures it takes from an evaluation."""

import builtins
import functools
import inspect
import itertools
import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch.overrides import TorchFunctionMode

from onemesh._torch import autograd
from onemesh._torch.patches import Original, Patches
from onemesh._util import pytree
from onemesh.tools.check import printed
from onemesh.tools.check.plain.trace import Facts, State, line

_READS = frozenset({"item", "tolist", "numpy", "__float__", "__int__", "__format__", "__repr__"})
_PICKS = frozenset({"__getitem__", "select", "squeeze", "view", "reshape"})
_DIVIDES = frozenset({"div", "div_", "true_divide", "__truediv__", "__itruediv__"})
_MULTIPLIES = frozenset({"mul", "mul_", "__mul__", "__rmul__", "__imul__"})
_GATHERS = ("all_gather", "all_gather_into_tensor", "all_gather_single")
_FEW = 16  # values in a figure
_PATIENCE = 1024  # backward calls without a step


class Losses(TorchFunctionMode):
    """A term of the loss is a call that makes one differentiable number of many."""

    def __init__(self, state: State, stop: Callable[[], None]) -> None:
        super().__init__()
        self._state, self._stop = state, stop
        self._broken: str | None = None
        self._exact = False  # inside torch's differentiable gather

    def install(self, patches: Patches) -> None:
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(builtins, "print", self._print)
        patches.wrap(differentiable, "all_gather", self._differentiable_gather)
        for name in filter(functools.partial(hasattr, dist), _GATHERS):
            patches.wrap(dist, name, self._gather)
        for name in ("all_reduce", "reduce", "gather", "all_gather_object", "gather_object"):
            patches.wrap(dist, name, functools.partial(self._combine, name))
        patches.enter_context(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, state = func(*args, **kwargs or {}), self._state
        if state.hidden:
            return result
        name = getattr(func, "__name__", "")
        if type(result) is torch.Tensor and result.requires_grad and name != "__get__":
            state.trace.see_dtype(result.dtype)
            if not result.dim() and result.grad_fn is not None and result.is_floating_point():
                self._scalar(name, args, kwargs or {}, result)
        elif name in _READS and type(args[0]) is torch.Tensor:
            self.figure(args[0])
        return result

    def figure(self, value: torch.Tensor, reduced: bool = False) -> None:
        """Note a number that the script takes from the pass that has just ended."""
        one = self._state.current
        if one is not None and one.ended and not one.trains and len(one.figures) < 4096:
            with self._state:
                one.figures += [{"value": x, "where": line(), "reduced": reduced} for x in _few(value)]

    def _print(self, original: Original, *args: Any, **kwargs: Any) -> None:
        one = self._state.current
        if one is not None and one.ended and not one.trains and line(1) == line():
            for number in printed.numbers(" ".join(map(str, args))):
                facts = {"value": number.value, "where": line(), "reduced": False, "digits": number.digits}
                one.figures.append(facts | {"unit": number.unit})
        original(*args, **kwargs)

    def _scalar(self, name: str, args: Any, kwargs: Any, result: torch.Tensor) -> None:
        step, value = self._state.step, result.item()
        if not math.isfinite(value):
            self._broken = self._broken or line()
        source = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)), result)
        number = next((arg for arg in args[1:2] if isinstance(arg, int | float) and arg), None)
        if source.dim() and name not in _PICKS and torch.is_grad_enabled():
            term: Facts = {"where": line(), "name": name, "value": value, "factor": None}
            term["items"] = _items(name, args, kwargs, source)
            step.terms.append(term)
            result.grad_fn.register_prehook(functools.partial(_note_factor, term))  # type: ignore[union-attr]
        elif number and name in _DIVIDES | _MULTIPLIES:
            step.divisors.append((number if name in _DIVIDES else 1 / number, line()))

    def _backward(self, original: Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        state = self._state
        if state.hidden or autograd.in_backward():
            return original(tensors, *args, **kwargs)
        state.train()
        if not state.step.backwards and (one := state.current) and one.indices:
            state.step.batch = one.indices[-1] or one.marks[-1]
        state.step.backwards.append(line())
        if len(state.step.backwards) > _PATIENCE:
            self._stop()
        if state.recorded and state.number < len(steps := state.recorded[0].steps):
            most = len(steps[state.number].backwards) * (state.plan.ranks if state.plan.in_turn else 1)
            if len(state.step.backwards) > most:
                state.trace.see("accumulates")
                self._stop()
        with state:
            losses = [
                t for t in ([tensors] if isinstance(tensors, torch.Tensor) else tensors) if t.numel() == 1
            ]
            if broken := [loss.item() for loss in losses if not loss.isfinite()]:
                state.trace.see("not finite", value=str(broken[0]), where=self._broken or line())
                state.trace.write(state.plan, state.rank)
        self._broken = None
        # Code that backward calls, as for activation checkpoints, is no further pass.
        with state:
            return original(tensors, *args, **kwargs)

    def _combine(self, name: str, original: Original, *args: Any, **kwargs: Any) -> Any:
        state, one = self._state, self._state.current
        if one is None or one.trains or state.hidden:
            return original(*args, **kwargs)
        given = list(inspect.signature(original).bind(*args, **kwargs).arguments.items())
        mine, op = given[name.startswith("all_gather")][1], dict(given).get("op", dist.ReduceOp.SUM)
        with state:
            facts = {"values": _few(mine), "sums": op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG)}
        one.combined.append(facts | {"where": state.blamed or line(), "gathers": "gather" in name})
        if (result := original(*args, **kwargs)) is None and "reduce" in name:
            self.figure(mine, reduced=True)
        return result

    def _gather(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """On one device there is no gather to cut the gradient, so the one rank's does not."""
        result = self._combine("all_gather", original, *args, **kwargs)
        out, tensor = (*args, *kwargs.values())[:2]
        if not self._exact and isinstance(tensor, torch.Tensor) and self._note_gather(tensor):
            whole = out[0] if isinstance(out, list) else out
            if not self._state.plan.records and tensor.requires_grad and not whole.requires_grad:
                whole.copy_(tensor.view_as(whole))
        return result

    def _differentiable_gather(self, original: Original, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        cuts = not (tensor.requires_grad and torch.is_grad_enabled()) and self._note_gather(tensor)
        if cuts and not self._state.plan.records:
            return (tensor,)
        self._exact = True
        try:
            return original(tensor, *args, **kwargs)
        finally:
            self._exact = False

    def _note_gather(self, tensor: torch.Tensor) -> bool:
        state = self._state
        if state.hidden or not state.step.calls or not tensor.is_floating_point() or tensor.dim() < 2:
            return False
        state.step.gathers.append({"where": line(), "attached": tensor.requires_grad})
        return True


def _few(data: Any) -> list[float]:
    """The numbers in a tensor or in a container, unless they are too many for figures."""
    found: list[float] = []
    for _, leaf in itertools.islice(pytree.leaves(data), _FEW + 1):
        if type(leaf) is torch.Tensor and not leaf.is_complex() and leaf.layout == torch.strided:
            found += leaf.detach().flatten()[: _FEW + 1].tolist()
        elif isinstance(leaf, numbers.Real):
            found.append(float(leaf))
    return list(map(float, found)) if len(found) <= _FEW else []


def _items(name: str, args: Any, kwargs: Any, source: torch.Tensor) -> float:
    """What a mean by this call divides by."""
    target = args[1] if len(args) > 1 else kwargs.get("target")
    if name not in ("cross_entropy", "nll_loss") or target is None or target.is_floating_point():
        return source.numel()
    counted, weight = target[target != kwargs.get("ignore_index", -100)], kwargs.get("weight")
    return float(len(counted) if weight is None else weight[counted].sum())


def _note_factor(term: Facts, gradients: Any) -> None:
    """The derivative of the loss by this term."""
    if gradients[0] is not None and gradients[0].numel() == 1:
        term["factor"] = (term["factor"] or 0) + gradients[0].item()
