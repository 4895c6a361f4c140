"""Give each batch random numbers of its own, which depend on nothing that was drawn before it.

While a batch is current, torch's CPU generator holds its state. The script's own waits until no batch is.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch.utils.data import get_worker_info

from onemesh._torch import autograd
from onemesh._util.seeds import key
from onemesh.step.current.batch import Batch, Draws
from onemesh.step.current.current_batch import CurrentBatch
from onemesh.tensor.random import stream


class Keys:
    """Switches the generators with the current batch.

    Args:
        exact: If not, each rank's rows get numbers of their own, from the GPU's generator too.
        keyed: Whether draws are keyed at all. If not, torch's kernels make them.
    """

    def __init__(self, current: CurrentBatch, device: torch.device, exact: bool, keyed: bool) -> None:
        self._current, self._exact, self._keyed = current, exact, keyed
        self._generators = [torch.default_generator]
        if device.type == "cuda" and not exact:
            self._generators.append(torch.cuda.default_generators[device.index])
        self._outside = Draws(0)

    def in_step(self) -> bool | None:
        """As `stream.in_step`."""
        current = self._current
        trains = threading.get_ident() == current.thread and not current.reading
        if not self._keyed or not (trains or autograd.in_backward()) or get_worker_info() is not None:
            return None
        return current.batch is not None

    def switch(self, old: Batch | None, new: Batch | None) -> None:
        if old is None:  # so that `torch.manual_seed` between loops changes later batches
            self._outside.seed = stream.position()
        (self._outside if old is None else old.draws).states = self.states()
        draws = self._outside if new is None else new.draws
        if draws.states is not None:
            self.restore(draws.states)
        elif new is not None:
            self._seed(key(draws.seed, self._outside.seed, 0 if self._exact else new.start))

    def _seed(self, name: int) -> None:
        for generator in self._generators:
            generator.manual_seed(name)
        if self._keyed:
            stream.seed(name)

    def states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    def restore(self, states: Any) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)

    def after_parts(self, states: list[torch.Tensor] | None) -> None:
        """Go on as after the uncut batch, whose draws ended in `states`; with None, from a new key."""
        if self._current.batch is not None and states is not None:
            self.restore(states)
        elif self._current.batch is not None:
            self._seed(key(self.name_of(self.states()), "parts"))
        else:
            torch.empty((), dtype=torch.int64, device="cpu").random_()

    @staticmethod
    def name_of(states: list[torch.Tensor]) -> int:
        return xxhash.xxh3_64_intdigest(states[0].numpy().tobytes()) >> 1

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """A block whose draws are alike on all ranks, though `exact=False`."""
        batch = self._current.batch
        with contextlib.nullcontext() if self._exact or batch is None else self._current.using(None):
            yield

    @contextlib.contextmanager
    def without_batch(self) -> Iterator[None]:
        """Key the draws of a model's forward on rows whose loop is over, which else would be gathered."""
        stream.seed(self.name_of(states := self.states()))
        first = stream.position()
        try:
            yield
        finally:
            drew = stream.position() != first
            self.restore(states)
            if drew:
                torch.empty((), dtype=torch.int64, device="cpu").random_()
