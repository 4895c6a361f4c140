"""Give scripts true gradients, though backward carries partial sums: in hooks, and from `autograd.grad`.

A pass starts from each rank's share of the gradient. Wherever a script's own code gets to see one, the
ranks add theirs up first, and each goes on with its share of what that code gives back.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from onemesh._torch import autograd, compiler
from onemesh.errors import UnimplementedError
from onemesh.tensor import collectives, leaves
from onemesh.tensor.axis import Axis
from onemesh.tensor.context import context
from onemesh.tensor.redistribute import conform, resolve, zeros_after
from onemesh.tensor.sharded import Sharded, axes_of, rewrap, unwrap

Tensor = torch.Tensor
Engine = Callable[..., Any]

_register_hook: Any = Tensor.register_hook
_retain_grad = Tensor.retain_grad


def partial_along(layouts: Sequence[Any], unmapped: frozenset[Axis] = frozenset()) -> list[Axis]:
    """The axes along which the running pass has a partial sum, for a tensor of these layouts."""
    own, axes = axes_of(layouts), context.axes if compiler.is_tracing() else context.partial or ()
    return [axis for axis in axes if axis not in own and axis not in unmapped]


class GradientLayout:
    """Converts one tensor's gradient between what autograd carries and what the script must see."""

    def __init__(self, x: Tensor) -> None:
        plain, layouts = unwrap(x)
        self.layouts, self._unmapped = [one for one in layouts if one.axis is not None], context.unmapped
        self._kind = plain.shape, plain.dtype, plain.device

    def true(self, gradient: Tensor | None, linear: bool = False) -> Tensor | None:
        """Local or partial -> one device's gradient. Code that is `linear` in it can take the partial sum."""
        axes = [] if linear else partial_along(self.layouts, self._unmapped)
        if gradient is None and not (context.irregular and (axes or self.layouts)):
            return None
        if gradient is None:  # this rank held nothing there, but others did
            gradient = torch.zeros(self._kind[0], dtype=self._kind[1], device=self._kind[2])
        return rewrap(collectives.true_gradient(gradient, axes), self.layouts)

    def reduced(self, gradient: Tensor) -> Tensor:
        """Summed over the dims along which the tensor was broadcast, as the engine would."""
        shape = self.layouts[0].shape if self.layouts else gradient.shape
        return gradient if gradient.shape == shape else gradient.sum_to_size(shape)

    def partial(self, gradient: Tensor | None, linear: bool = False) -> Tensor | None:
        """The reverse of `true`."""
        if gradient is None:
            return None
        mine = conform(gradient, self.layouts)
        return mine if linear else collectives.share_of(mine, partial_along(self.layouts, self._unmapped))


def is_torchs(function: Any) -> bool:
    """Whether code is torch's own or ours, which only times or passes on the gradients that it hears of."""
    function = function.func if isinstance(function, functools.partial) else function
    return str(getattr(function, "__module__", "")).partition(".")[0] in ("torch", "onemesh")


def register_hook(x: Tensor, hook: Callable[[Tensor], Any]) -> Any:
    """`x.register_hook(hook)`. A replicated leaf's hooks are called later, once its gradient is summed."""
    plain = unwrap(x)[0]
    if is_torchs(hook) or (plain is x and x.is_leaf) or not (context.axes or plain is not x):
        return _register_hook(plain, hook)
    return _hook(x, hook)


def _hook(x: Tensor, hook: Callable[[Tensor], Any]) -> Any:
    slot = GradientLayout(x)

    def with_true_gradient(gradient: Tensor | None) -> Tensor | None:
        true = slot.true(gradient)
        return None if true is None else slot.partial(hook(true))

    with_true_gradient.sees_true = True  # type: ignore[attr-defined]
    return _register_hook(unwrap(x)[0], with_true_gradient)


def retain_grad(x: Tensor) -> None:
    """`x.retain_grad()`, which must keep the true gradient."""
    plain, layouts = unwrap(x)
    if plain.is_leaf or not (set(context.axes) - set(axes_of(layouts)) - context.unmapped):
        _retain_grad(plain)
        return
    alive, kept = weakref.ref(plain), list[Tensor]()

    def keep(gradient: Tensor) -> None:
        if (tensor := alive()) is not None:
            mine = unwrap(gradient)[0]
            kept[:] = [kept[0] + mine if kept else mine.clone()]
            tensor.grad = kept[0]

    _hook(x, keep)


def hook_module(original: Callable[..., Any], hook: Any, register: Callable[[Any], None], args: Any) -> Any:
    """In place of `BackwardHook._apply_on_tensors`, which hooks a module's inputs or outputs."""
    places = [at for at, arg in enumerate(args) if isinstance(arg, Tensor)]
    given = [resolve(args[at]) for at in places]
    slots = list(map(GradientLayout, given))

    class Node:
        def __init__(self, node: Any) -> None:
            self._node = node

        def register_hook(self, inner: Callable[..., Any]) -> None:
            def with_true_gradients(gradients: Any, _: Any) -> Any:
                true = tuple(
                    slot.true(one) if x_trains else None
                    for slot, one, x_trains in zip(slots, gradients, trains, strict=True)
                )
                changed = inner(true, true)
                return changed and tuple(slot.partial(one) for slot, one in zip(slots, changed, strict=True))

            self._node.register_hook(with_true_gradients)

    trains = [x.requires_grad for x in given]
    plain, found = original(hook, lambda node: register(Node(node)), tuple(unwrap(x)[0] for x in given))
    if found is None:
        return args, None
    members = list(args)
    for at, slot, x in zip(places, slots, plain, strict=True):
        members[at] = rewrap(x, slot.layouts)
    return (tuple(members) if type(args) is tuple else type(args)(*members)), places


@contextlib.contextmanager
def in_pass(axes: Sequence[Axis], roots: Sequence[Any]) -> Iterator[None]:
    """A block in which autograd runs from `roots`, with partial sums along `axes`."""
    before, nested = context.partial, autograd.in_backward()
    sharded = {axis for root in roots if isinstance(root, Tensor) for axis in axes_of(unwrap(root)[1])}
    context.partial = tuple(axes)
    for axis in context.axes:
        axis.alike = axis in axes and axis not in sharded and not nested
    try:
        yield
    finally:
        context.partial = before
        for axis in context.axes:
            axis.alike = False


def plain_of(tensors: Sequence[Any]) -> tuple[Any, ...]:
    """The local tensors, which are what autograd has recorded. A `GradientEdge` stays as it is."""
    return tuple(unwrap(resolve(x))[0] if type(x) is Sharded else x for x in tensors)


def seeds(roots: Sequence[Any], gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Inside `in_pass`: this rank's shares of the roots' true gradients."""
    return tuple(
        GradientLayout(root if isinstance(root, Tensor) else gradient).partial(gradient)
        if gradient is not None
        else None
        for root, gradient in zip(roots, gradients, strict=True)
    )


def axes_under(found: leaves.Graph) -> list[Axis]:
    """The axes along which `autograd.grad` must carry partial sums through this graph."""
    if autograd.in_backward() and context.partial is not None and found.axes - context.unmapped:
        return [axis for axis in context.axes if axis not in context.unmapped]
    outermost = min((axis.depth for axis in found.axes), default=len(found.axes) + 9)
    return [axis for axis in context.axes if axis.depth >= outermost and axis not in context.unmapped]


def grad(
    engine: Engine, roots: Any, gradients: Any, retain: bool, create: bool, inputs: Any, unused: bool
) -> Any:
    """`torch.autograd.grad`, from the arguments that it gives the engine."""
    inputs = [resolve(x) for x in inputs]
    found = leaves.walk_graph(roots)
    if any(axis.size > 1 and axis not in context.axes for axis in found.axes):
        raise UnimplementedError(
            "`torch.autograd.grad` cannot pass through a sum or a gather of the ranks' own values",
            hint="call `run.backward(loss)`; take `autograd.grad` of values from before the reduction",
        )
    axes = axes_under(found)
    with in_pass(axes, roots):
        differs = context.irregular and bool(axes)
        found = engine(
            plain_of(roots),
            seeds(roots, gradients),
            retain,
            create,
            plain_of(inputs),
            unused or differs,
            accumulate_grad=False,
        )
        reached = [one is not None for one in found]
        for axis in axes if differs else ():
            reached = collectives.all_reduce_object(
                axis, reached, lambda lists: list(map(any, zip(*lists, strict=True)))
            )
        if not (unused or all(reached)):
            raise RuntimeError(
                f"The differentiated Tensor at index {reached.index(False)} appears to not have been used "
                "in the graph. Set allow_unused=True if this is the desired behavior."
            )
        for axis in axes:
            axis.alike = False
        with torch.set_grad_enabled(create):
            return tuple(
                _result(x, one) if used else None for x, one, used in zip(inputs, found, reached, strict=True)
            )


def _result(x: Any, gradient: Tensor | None) -> Any:
    if not isinstance(x, Tensor):  # an edge
        return gradient if gradient is None else collectives.true_gradient(gradient, context.partial or ())
    if gradient is None or (context.irregular and torch.is_grad_enabled() and not gradient.requires_grad):
        plain = unwrap(x)[0]
        (zeros,) = zeros_after([plain], [plain], [plain.shape])
        gradient = zeros if gradient is None else zeros + gradient
    return GradientLayout(x).true(gradient)


def nested(engine: Engine, roots: Any, gradients: Any, retain: bool, create: bool, inputs: Any) -> None:
    """A `backward` inside another, as a reentrant checkpoint makes.

    The leaves that it brings along get their true gradients. Those known before are the outer pass's.
    """
    axes = [axis for axis in context.partial or () if axis not in context.unmapped]
    found = leaves.walk_graph(roots)
    with in_pass(axes, roots):
        engine(
            plain_of(roots),
            seeds(roots, gradients),
            retain,
            create,
            plain_of(inputs),
            True,
            accumulate_grad=True,
        )
        for met in found.leaves:
            leaves.add(met)
        for name, (alive, own) in list(leaves.free.items()):
            leaf = None if name in leaves.earlier[-1] else alive()
            if leaf is not None and not isinstance(leaf, torch.nn.Parameter):
                if leaf.grad is not None:
                    leaf.grad = collectives.true_gradient(
                        leaf.grad, [axis for axis in axes if axis not in own]
                    )
                leaves.drop(leaf)
