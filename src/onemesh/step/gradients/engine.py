"""Meet every call of autograd's engine, so that `backward()` and `autograd.grad` know of the ranks."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from onemesh._torch import autograd, compiler, functions
from onemesh._torch.patches import Patches
from onemesh.step.collectives.weights import Weight
from onemesh.tensor import gradients as partial
from onemesh.tensor.axis import Axis
from onemesh.tensor.context import context
from onemesh.tensor.leaves import Survey
from onemesh.tensor.microbatch import Part, changed
from onemesh.tensor.sharded import Sharded, Whole, is_sharded, wrap

Tensor = torch.Tensor


@dataclass
class Pass:
    """A backward pass that fills `.grad`, as the engine is asked for it. One without `roots` does nothing."""

    engine: Callable[..., Any] = lambda *args, **kwargs: None
    roots: Sequence[Any] = ()
    seeds: Sequence[Tensor | None] = ()
    retain: bool = False
    create: bool = False
    inputs: Sequence[Any] = ()

    @property
    def loss(self) -> Tensor | None:
        """Its root, if that is one number."""
        root = self.roots[0] if len(self.roots) == 1 else None
        return root if isinstance(root, Tensor) and root.numel() == 1 and not is_sharded(root) else None

    def run(self, axes: Sequence[Axis] = (), factor: Weight = 1.0) -> None:
        """Add `factor` times the gradients, which along `axes` are partial sums."""
        with partial.in_pass(axes, self.roots):
            seeds = partial.seeds(self.roots, self.seeds)
            if isinstance(factor, Tensor) or factor != 1:
                seeds = tuple(None if seed is None else (seed * factor).to(seed.dtype) for seed in seeds)
            roots, inputs = partial.plain_of(self.roots), partial.plain_of(self.inputs)
            self.engine(roots, seeds, self.retain, self.create, inputs, True, accumulate_grad=True)


def may_nest(found: Survey) -> bool:
    """Whether a pass may run another inside it, as a reentrant checkpoint does."""
    return any("checkpoint" in type(node).__name__.lower() for node in found.nodes)


def intercept(patches: Patches, backward: Callable[[Pass], None]) -> None:
    """Hand each outermost `backward` to that function, until `patches` are closed."""
    autograd.wrap_engine(patches, compiler.except_while_tracing(functools.partial(_called, backward)))


def _called(backward: Callable[[Pass], None], engine: Any, *args: Any, **options: Any) -> Any:
    roots, seeds, retain, create, inputs, *rest = args
    has_shards = context.axes or context.part or any(type(x) is Sharded for x in (*roots, *inputs))
    accumulates = options["accumulate_grad"]
    own = autograd.in_backward() or not (accumulates or context.collectives)
    if functions.transforming() or (own and not has_shards):
        return engine(*args, **options)
    if not accumulates:
        unused = rest[0] if rest else options["allow_unreachable"]
        found = partial.grad(engine, roots, seeds, retain, create, inputs, unused)
        return _of_part(context.part, roots, found) if context.part and context.part.checks else found
    if autograd.in_backward() or context.unmapped:
        return partial.nested(engine, *args[:5])
    backward(Pass(engine, roots, seeds, retain, create, inputs))
    return ()


def _of_part(part: Part, roots: Sequence[Any], gradients: Sequence[Any]) -> tuple[Any, ...]:
    """What `autograd.grad` gives in a microbatch. Only the rows' gradients of a sum are the batch's."""
    tallies = [tally for root in roots if (tally := part.tally_of(root))]
    if any(map(is_sharded, gradients)) and any(one.kind not in ("sum", "row") for one in tallies):
        more = "take the gradient of a sum over the rows; or "
        raise changed("`autograd.grad` is taken of a value that depends on their size", more=more)
    if not (tallies or any(map(is_sharded, roots))):
        return tuple(gradients)
    tally = part.mixed("a gradient over all the rows is used")
    return tuple(wrap(x, Whole(x.shape, tally=tally)) if type(x) is Tensor else x for x in gradients)
