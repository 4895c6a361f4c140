"""Bring a module to the device with rank 0's values, making those of a `meta` module first."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import nn

from onemesh.errors import InvalidArgumentError
from onemesh.exact import replicas
from onemesh.step import Step

_RESETS = ("reset_parameters", "_reset_parameters")


def to_device(
    step: Step,
    root: nn.Module,
    done: Callable[[nn.Module], None] | None = None,
    units: tuple[nn.Module, ...] = (),
) -> None:
    """Place all of `root`. Each of `units` is passed to `done` as soon as it is complete.

    `done` shards it, so a model never needs more than one whole block on the device.
    """
    maker = _Maker(step, root)
    with step.using(None):
        for module, initializer in _inside_out(root, None, set()):
            maker.make(module, initializer)
            if module is root or any(module is unit for unit in units):
                maker.finish(module)
                if done is not None:
                    done(module)


def _inside_out(
    module: nn.Module, initializer: Callable[[nn.Module], None] | None, seen: set[int]
) -> Iterator[tuple[nn.Module, Callable[[nn.Module], None] | None]]:
    """Modules in the order in which their constructors end, each with the `_init_weights` above it."""
    seen.add(id(module))
    initializer = getattr(module, "_init_weights", initializer)
    for child in module.children():
        if id(child) not in seen:
            yield from _inside_out(child, initializer, seen)
    yield module, initializer


class _Maker:
    def __init__(self, step: Step, root: nn.Module) -> None:
        self._step = step
        self._names = {id(module): name for name, module in root.named_modules()}
        self._made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by id, the meta tensor and its twin
        self._unchecked: list[tuple[str, nn.Module, str]] = []
        self._new: set[int] = set()  # modules in which all was on `meta`

    @torch.no_grad()
    def make(self, module: nn.Module, initializer: Callable[[nn.Module], None] | None) -> None:
        own = [
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ]
        inner = [child for child in module.children() if any(True for _ in child.parameters())]
        if not any(t.is_meta for _, t in own) and not any(id(child) in self._new for child in inner):
            return
        kept = [(t, t.clone()) for _, t in own if not t.is_meta]
        for name, tensor in own:
            if tensor.is_meta:
                setattr(module, name, self._twin(tensor))
                self._unchecked.append((f"{self._names[id(module)]}.{name}".lstrip("."), module, name))
        if own or all(id(child) in self._new for child in inner):
            self._new.add(id(module))
            for reset in _RESETS:
                getattr(module, reset, lambda: None)()
            if initializer is not None:
                initializer(module)
        for tensor, value in kept:
            tensor.copy_(value)

    def finish(self, module: nn.Module) -> None:
        for path, owner, name in self._unchecked:
            if (getattr(owner, name) == _unset(getattr(owner, name))).any() or getattr(
                owner, name
            ).isnan().any():
                raise InvalidArgumentError(
                    f"{path} is on the meta device, and nothing gives it a value",
                    hint=f"set it in a `reset_parameters` method of {type(owner).__name__}",
                )
        self._unchecked.clear()
        self._step.device.module_to_device(module)
        replicas.copy_from_main(self._step.world, [*module.parameters(), *module.buffers()], "model")

    def _twin(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._made:
            twin = torch.empty_like(tensor, device=self._step.world.device)
            twin.fill_(False if twin.dtype == torch.bool else _unset(twin))
            if isinstance(tensor, nn.Parameter):
                twin = nn.Parameter(twin, tensor.requires_grad)
            self._made[id(tensor)] = tensor, twin
        return self._made[id(tensor)][1]


def _unset(tensor: torch.Tensor) -> float:
    """A value that no initialisation gives."""
    exact = not (tensor.is_floating_point() or tensor.is_complex() or tensor.element_size() == 1)
    return torch.iinfo(tensor.dtype).min if exact else math.nan if tensor.element_size() > 1 else 0.5
