"""Leave the script torch's own random numbers, except for dropout's, which are keyed by their place.

A draw that is not keyed is made whole on every rank, and so is that of `python script.py`. Dropout is too
large for that. Each of its keys is one number from the device's generator, so whatever saves, restores or
seeds that generator steers dropout as it does on one device.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from onemesh._torch import dispatch_modes
from onemesh._torch.patches import Original, Patches
from onemesh.step.current.keys import Keys
from onemesh.tensor import execution, rules
from onemesh.tensor.plans import Plan
from onemesh.tensor.random import aten_kernels, attention, stream
from onemesh.tensor.rules import draws
from onemesh.tensor.rules.table import RULES
from onemesh.tensor.sharded import tensors_in

_KERNELS = "bernoulli_.float", "native_dropout"
_OTHER_RULES = draws.fill, draws.rrelu, draws.dirichlet, draws.multinomial


class KeyedDropout(threading.local):
    """Tells `stream` which draws are dropout's, and gives it their keys.

    Args:
        in_step: Whether the running code is part of the training, and not of a data set or the setup.
    """

    _device: torch.device | None = None  # that of the dropout which this thread is drawing

    def __init__(self, in_step: Callable[[], bool]) -> None:
        self._in_step = in_step

    def before_run(self, patches: Patches) -> None:
        """Mark dropout's draws as they are made. A Run binds these functions, so this comes first."""
        for name in "sample", "_compose":
            patches.wrap(aten_kernels, name, self._kernel)
        patches.wrap(aten_kernels, "_dropout", functools.partial(self._keyed, True))
        patches.wrap(attention, "attend", functools.partial(self._keyed, True))
        patches.wrap(execution, "run", self._on_shards)

    def after_run(self, patches: Patches) -> None:
        """A Run keys all draws of a step. Have it key only the marked ones, and leave the rest to torch."""
        patches.set(stream, in_step=lambda: None if self._device is None else True, next_key=self._next_key)
        patches.set(stream, counts_on_cpu=False)
        for name in "rand_like", "randn_like", "randint_like":
            patches.put(RULES, name, lambda *args, **kwargs: _like)
        rules.find.cache_clear()
        patches.callback(rules.find.cache_clear)

    def _kernel(self, original: Original, operator: str, *args: Any, **kwargs: Any) -> Any:
        return self._keyed(operator in _KERNELS, functools.partial(original, operator), *args, **kwargs)

    def _on_shards(self, original: Original, plan: Plan, args: Any, kwargs: Any) -> Any:
        if plan.draws is None:
            return original(plan, args, kwargs)
        masks = plan.func is torch.Tensor.bernoulli_ and len(list(tensors_in((args, kwargs)))) == 1
        return self._keyed(masks or rules.find(plan.func) not in _OTHER_RULES, original, plan, args, kwargs)

    def _keyed(self, is_dropout: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Only dropout's draws are keyed, and a kernel cannot tell whose it makes, so the caller is noted."""
        before = self._device
        self._device = next(tensors_in((args, kwargs))).device if is_dropout and self._in_step() else None
        try:
            return function(*args, **kwargs)
        finally:
            self._device = before

    def _next_key(self) -> int:
        if stream.running.key is not None:
            return stream.running.key
        device = self._device or torch.device("cpu")
        generator = torch.cuda.default_generators[0] if device.type == "cuda" else torch.default_generator
        with dispatch_modes.uncounted():
            name = state_of(generator)
            torch.empty((), dtype=torch.int64, device=device).random_()  # the host waits for no GPU
        return name


def state_of(generator: torch.Generator) -> int:
    """A number that changes when `generator` draws."""
    return Keys.name_of([generator.get_state()])


def _like(func: Any, x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """`randn_like` and its kin draw the whole tensor, as on one device. Nothing of `x` is gathered."""
    whole = torch.empty_strided(list(map(int, x.shape)), x.stride(), dtype=x.dtype, device=x.device)
    return func(whole, *args, **kwargs)
