"""See every operator that a thread runs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from onemesh._torch import compiler, operators

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

Mode = TorchDispatchMode
_PLAIN = torch.Tensor.__torch_dispatch__


class Observer(TorchDispatchMode):
    """Hands `handler(op, args, kwargs)` each operator on plain tensors, between `start` and `stop`.

    It lies beneath all other modes, so that a script's own may begin and end at any time. `torch.compile`
    compiles as if it were not there.
    """

    supports_higher_order_operators = True

    def __init__(self, handler: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = compiler.uncompiled(handler)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's own way imports dynamo, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(op, operators.Op) or compiler.is_tracing():
            return op(*args, **(kwargs or {}))
        if any(kind is not FakeTensor and kind.__torch_dispatch__ is not _PLAIN for kind in types):
            return NotImplemented  # the subclass comes back with the operators that it runs on its insides
        # Outside inference mode, autograd has taken such an operator apart.
        if torch.is_inference_mode_enabled() and operators.describe(op).composite:
            self.start()
            try:
                return operators.decompose(op, *args, **(kwargs or {}))
            finally:
                self.stop()
        return self._handler(op, args, kwargs or {})

    def start(self) -> None:
        self._restack([self])

    def stop(self) -> None:
        self._restack([])

    def _restack(self, beneath: list[Any]) -> None:
        _replace(above := _modes(), [*beneath, *(mode for mode in above if mode is not self)])


@contextlib.contextmanager
def pushed(mode: Mode) -> Iterator[None]:
    """Have a mode on in this thread. `with mode:` would set flags that all threads share."""
    _replace([], [mode])
    try:
        yield
    finally:
        _replace([mode], [])


def _replace(old: list[Any], new: list[Any]) -> None:
    """Take the modes `old` off the top of this thread's stack, and put `new` there."""
    for _ in old:
        torch._C._pop_torch_dispatch_stack(None)
    for mode in new:
        torch._C._push_on_torch_dispatch_stack(mode)


def _modes() -> list[Any]:
    """Without torch's own modes, which have a key, and lie beneath all others wherever they are pushed."""
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return [mode for mode in modes if not hasattr(mode, "_mode_key")]


def uncounted() -> contextlib.AbstractContextManager[Any]:
    """A block whose operators selective checkpointing does not count: a recomputation may run others."""
    return _without_checkpoints_modes() if torch._C._len_torch_dispatch_stack() else _NOTHING


_NOTHING = contextlib.nullcontext()


@contextlib.contextmanager
def _without_checkpoints_modes() -> Iterator[None]:
    modes = _modes()
    kept = [mode for mode in modes if type(mode).__module__ != "torch.utils.checkpoint"]
    _replace(modes, kept)
    try:
        yield
    finally:
        _replace(kept, modes)


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    """The tensor that autograd knows `view` to be a view of."""
    return view._base


def has_values(tensor: torch.Tensor) -> bool:
    """False for a tensor that only stands for one, as under `FakeTensorMode`."""
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def has_storage(tensor: torch.Tensor) -> bool:
    """Whether `untyped_storage()` works. torch has no public way to ask."""
    return bool(torch._C._has_storage(tensor)) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor has memory of its own, and does not wrap others, as a DTensor or `vmap`'s does."""
    return not (hasattr(tensor, "__tensor_flatten__") or tensor.is_nested) and has_storage(tensor)
