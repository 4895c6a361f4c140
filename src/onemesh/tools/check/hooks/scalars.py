"""Record the terms of a script's loss, its own collectives, and the figures of its evaluations."""

import builtins
import functools
import itertools
import math
import numbers
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal

import torch
import torch.distributed.nn.functional as differentiable
from torch.overrides import TorchFunctionMode

from onemesh._torch import autograd, collective_hooks
from onemesh._torch.patches import Original
from onemesh._util import pytree
from onemesh.tools.check import printed
from onemesh.tools.check.probe import Probe, call_site, called_by_user
from onemesh.tools.check.trace import CallSite, Collective, Figure, Pass, Term

_READS = frozenset({"item", "tolist", "numpy", "__float__", "__int__", "__format__", "__repr__"})
_PICKS = frozenset({"__getitem__", "select", "squeeze", "view", "reshape"})
_DIVIDES = frozenset({"div", "div_", "true_divide", "__truediv__", "__itruediv__"})
_MULTIPLIES = frozenset({"mul", "mul_", "__mul__", "__rmul__", "__imul__"})
_FEW = 16  # numbers in a tensor that is taken for figures
_MOST_FIGURES = 4096  # after one pass
_PATIENCE = 1024  # backward calls without a step


class Scalars(TorchFunctionMode):
    """Sees each call that gives a differentiable number, or reads a number from a tensor."""

    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self._probe = probe
        self._not_finite_at: CallSite = None

    def install(self) -> None:
        patches = self._probe.patches
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(builtins, "print", self._print)
        patches.wrap(differentiable, "all_gather", self._differentiable_gather)
        collective_hooks.wrap_direct_calls(patches, lambda: not self._probe.paused, self._collective)
        patches.enter_context(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self._probe.paused:
            return result
        name = getattr(func, "__name__", "")
        if type(result) is torch.Tensor and result.requires_grad and name != "__get__":
            self._probe.see_dtype(result.dtype)
            if not result.dim() and result.grad_fn is not None and result.is_floating_point():
                self._scalar(name, args, kwargs or {}, result)
        elif name in _READS and type(args[0]) is torch.Tensor:
            note_figures(self._probe, args[0])
        return result

    def _scalar(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        step, value = self._probe.step, result.item()
        if not math.isfinite(value):
            self._not_finite_at = self._not_finite_at or call_site()
        source = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)), result)
        number = next((arg for arg in args[1:2] if isinstance(arg, int | float) and arg), None)
        if source.dim() and name not in _PICKS and torch.is_grad_enabled():
            step.terms.append(term := Term(call_site(), name, value, _items(name, args, kwargs, source)))
            result.grad_fn.register_prehook(functools.partial(_add_factor, term))
        elif number and name in _DIVIDES | _MULTIPLIES:
            step.divisors.append((float(number if name in _DIVIDES else 1 / number), call_site()))

    def _backward(self, original: Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        """A backward call shows which batches are trained on, and whether the loss is finite."""
        probe, step = self._probe, self._probe.step
        if probe.paused or autograd.in_backward():
            return original(tensors, *args, **kwargs)
        probe.backward()
        if len(step.backwards) == 1 and (one := probe.current) and one.indices:
            step.batch = one.indices[-1] or one.checksums[-1]
        if len(step.backwards) > _PATIENCE:
            probe.stop()
        turns = probe.plan.recorded.ranks if probe.plan.in_turn else 1
        if (recorded := probe.recorded_step) and len(step.backwards) > len(recorded.backwards) * turns:
            probe.see("accumulates")
            probe.stop()
        with probe.paused:  # what backward runs, as for activation checkpoints, is no further forward pass
            losses = [tensors] if isinstance(tensors, torch.Tensor) else tensors
            if broken := [loss.item() for loss in losses if loss.numel() == 1 and not loss.isfinite()]:
                probe.see("not finite", str(broken[0]), self._not_finite_at)
                probe.save()
            self._not_finite_at = None
            return original(tensors, *args, **kwargs)

    def _print(self, original: Original, *args: Any, **kwargs: Any) -> None:
        """What a script prints after an evaluation is its result, and is compared."""
        if (one := _finished_evaluation(self._probe)) and called_by_user():
            found = printed.numbers(" ".join(map(str, args)))
            one.figures += [Figure(x.value, call_site(), "printed", x.digits, x.unit) for x in found]
        original(*args, **kwargs)

    def _collective(self, run: Callable[[], Any], call: collective_hooks.Call, caller: FrameType) -> Any:
        probe, inputs = self._probe, pytree.tensors(call.inputs)
        if call.kind == "reduce_scatter" or not inputs:
            return run()
        objects, reduces = collective_hooks.gathered_objects(), call.reduction is not None
        if not objects or inputs[0].dtype != torch.uint8:  # of an object's two collectives, the first
            kind = "summed" if call.reduction in ("SUM", "AVG") else "other"
            self._note_collective(kind if reduces else "gathered", objects or inputs)
        reads = reduces and not call.asynchronous and _finished_evaluation(probe) is not None
        # On one device there is no gather to cut the gradient, so the one rank's does not.
        cuts = call.kind == "all_gather" and self._note_gather(inputs[0])
        joins = cuts and probe.plan.reference is not None and inputs[0].requires_grad
        with probe.paused:
            work = run()
            if work is not None and (reads or joins):
                work.wait()
            if reads:
                note_figures(probe, inputs, "reduced")
            if joins and not (whole := call.outputs[0]).requires_grad:
                whole.copy_(inputs[0].view_as(whole))
        return work

    def _differentiable_gather(self, original: Original, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """Under `no_grad`, as in Lightning by default, it cuts the gradient. On one rank it must not."""
        cuts = not (tensor.requires_grad and torch.is_grad_enabled()) and self._note_gather(tensor)
        if cuts and self._probe.plan.reference:
            return (tensor,)
        if not self._probe.paused:
            self._note_collective("gathered", tensor)
        with self._probe.paused:
            return original(tensor, *args, **kwargs)

    def _note_collective(self, kind: Any, data: Any) -> None:
        probe = self._probe
        if probe.current is not None and not probe.current.trains:
            with probe.paused:
                where = probe.on_behalf_of or call_site()
                probe.current.collectives.append(Collective(where, kind, _few(data)))

    def _note_gather(self, tensor: torch.Tensor) -> bool:
        """Whether it gathers features, as for a contrastive loss."""
        probe = self._probe
        if probe.paused or not probe.step.forwards or not tensor.is_floating_point() or tensor.dim() < 2:
            return False
        probe.step.gathers.append((call_site(), tensor.requires_grad))
        return True


def note_figures(probe: Probe, data: Any, source: Literal["read", "reduced"] = "read") -> None:
    """Record the numbers that the script takes from an evaluation that has just ended."""
    if (one := _finished_evaluation(probe)) and len(one.figures) < _MOST_FIGURES:
        with probe.paused:
            one.figures += [Figure(value, call_site(), source) for value in _few(data)]


def _finished_evaluation(probe: Probe) -> Pass | None:
    one = probe.current
    return one if one is not None and one.ended and not one.trains else None


def _few(data: Any) -> list[float]:
    """The numbers in a tensor or in a pytree, unless they are too many for figures."""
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


def _add_factor(term: Term, gradients: Any) -> None:
    if gradients[0] is not None and gradients[0].numel() == 1:
        term.factor += gradients[0].item()
