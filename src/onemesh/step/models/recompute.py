"""`recompute=True`: a block keeps only its inputs, and runs again in backward."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from onemesh._torch import dispatch_modes
from onemesh._util.seeds import now_and_then
from onemesh.errors import InvalidArgumentError, UnimplementedError
from onemesh.step.models import half_weights
from onemesh.step.models.shard_writes import digest_of
from onemesh.tensor.sharded import unwrap

Buffers = list[tuple[nn.Module, str, torch.Tensor]]


def attach(root: nn.Module, blocks: Mapping[str, nn.Module]) -> None:
    """Replace each block's `forward`, which leaves its class, its hooks and its keys as they are."""
    if not blocks:
        raise InvalidArgumentError(
            f"recompute=True works block by block, but this {type(root).__name__} has no blocks",
            hint="keep its layers in a ModuleList or Sequential, or name their class: `shard=[Block]`",
        )
    for block in blocks.values():
        if "_recomputes" not in vars(block):
            vars(block).update(forward=_Recomputed(block, vars(block).get("forward")), _recomputes=True)


class _Recomputed:
    """A block's `forward` under `checkpoint`. Unlike a closure, it follows its block into a copy."""

    _replays = 0

    def __init__(self, block: nn.Module, forward: Callable[..., Any] | None) -> None:
        self._block, self._forward = block, forward

    @property
    def __wrapped__(self) -> Callable[..., Any]:  # libraries read a forward's signature
        return self._forward or functools.partial(type(self._block).forward, self._block)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        block, forward = self._block, self.__wrapped__
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # The second run must find what the first found, and leave no trace in a cache or a buffer.
        caches = {id(value): _snapshot(value) for value in (*args, *kwargs.values()) if _is_cache(value)}
        buffers = [(owner, name, buffer.clone()) for owner, name, buffer in _changing_buffers(block)]
        replaying = False

        def run(*inputs: Any) -> Any:
            def earlier(value: Any) -> Any:
                return _snapshot(caches[id(value)]) if id(value) in caches else value

            if not replaying:
                return forward(*inputs, **kwargs)
            with _copies_of(buffers), self._keeping_weights():
                return forward(
                    *map(earlier, inputs), **{name: earlier(value) for name, value in kwargs.items()}
                )

        if torch.compiler.is_compiling() and not (caches or buffers):  # so that it can follow
            return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
        output = checkpoint(run, *args, use_reentrant=False)
        replaying = True
        return output

    @contextlib.contextmanager
    def _keeping_weights(self) -> Iterator[None]:
        """Now and then, raise if the second run changes a weight once more. A clamp, for one, does not."""
        self._replays += 1
        before = _digests(self._block) if now_and_then(self._replays) else {}
        try:
            yield
        finally:  # torch ends a second run early, by an exception
            for name, digest in _digests(self._block).items() if before else ():
                if not torch.equal(digest, before.get(name, digest)):
                    raise UnimplementedError(
                        f"recompute=True runs each {type(self._block).__name__} twice, and so would "
                        f"change its {name} twice",
                        hint="make the change outside the forward, or keep the value in a buffer",
                    )


@torch.no_grad()  # or `checkpoint` would count what it saves
def _digests(block: nn.Module) -> dict[str, torch.Tensor]:
    found = {}
    for path, owner in block.named_modules():
        for name, _ in owner.named_parameters(recurse=False):
            values: Any = half_weights.memory_of(unwrap(getattr(owner, name))[0])
            plain = type(values) in (torch.Tensor, nn.Parameter) and values.layout == torch.strided
            if plain and dispatch_modes.has_values(values):
                found[f"{path}.{name}".lstrip(".")] = digest_of(torch.atleast_1d(values.detach()))
    return found


def _is_cache(value: Any) -> bool:
    """Whether it is one of transformers' stores of keys and values, or a layer of one."""
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__)


def _snapshot(value: Any) -> Any:
    """A copy of a cache that shares its tensors, which a dynamic cache replaces and never changes."""
    if type(value) is list:
        return [_snapshot(member) for member in value]
    if type(value) is dict:
        return {name: _snapshot(member) for name, member in value.items()}
    if not _is_cache(value):
        return value
    clone = copy.copy(value)
    vars(clone).update(_snapshot(vars(value)))
    return clone


def _changing_buffers(block: nn.Module) -> Buffers:
    return [
        (owner, name, buffer)
        for owner in block.modules()
        if owner.training
        for name, buffer in owner.named_buffers(recurse=False)
    ]


@contextlib.contextmanager
def _copies_of(buffers: Buffers) -> Iterator[None]:
    present = [(owner, name, getattr(owner, name)) for owner, name, _ in buffers]
    for owner, name, value in buffers:
        setattr(owner, name, value.clone())
    try:
        yield
    finally:
        for owner, name, value in present:
            setattr(owner, name, value)
