"""Give each batch random numbers of its own, which depend on nothing that was drawn before it.

While a batch is current, torch's CPU generator holds that batch's state. The script's own state is put back
when no batch is current.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch.utils.data import get_worker_info

from onemesh._torch import autograd
from onemesh._util.seeds import key
from onemesh.step.current.batch import Batch, Draws
from onemesh.step.current.current_batch import CurrentBatch
from onemesh.tensor.random import stream


@dataclass
class Seeding:
    """The Run's seed, and the number of calls of `run.split` so far. Together they key the next one."""

    seed: int
    splits: int = 0

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "counts": {"splits": self.splits}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed, self.splits = state["seed"], state["counts"].get("splits", self.splits)


class Keys:
    """Switches the state of torch's generators with the current batch.

    Args:
        exact: If not, each rank's rows get numbers of their own, from the GPU's generator too.
        keyed: Whether the kernels of `tensor/random/` draw the numbers. If not, torch's own do.
    """

    def __init__(self, current: CurrentBatch, device: torch.device, exact: bool, keyed: bool) -> None:
        self._current, self._exact, self.keyed = current, exact, keyed
        self._generators = [torch.default_generator]
        if device.type == "cuda" and not exact:
            self._generators.append(torch.cuda.default_generators[device.index])
        self._outside = Draws(0)  # the script's own state, while a batch is current

    def in_step(self) -> bool | None:
        """Whether a batch is current. None where torch's own kernels must draw, as in a data set."""
        current = self._current
        trains = threading.get_ident() == current.thread and not current.reading
        if not self.keyed or not (trains or autograd.in_backward()) or get_worker_info() is not None:
            return None
        return current.batch is not None

    def switch(self, old: Batch | None, new: Batch | None) -> None:
        """Save the generators' state in `old`, and load that of `new`. None stands for the script's own."""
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
        if self.keyed:
            stream.seed(name)

    def states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    def restore(self, states: Any) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)

    def after_parts(self, states: list[torch.Tensor] | None) -> None:
        """After microbatches, go on from the `states` that the whole batch would leave, or from a new key."""
        if self._current.batch is not None and states is not None:
            self.restore(states)
        elif self._current.batch is not None:
            self._seed(key(self.name_of(self.states()), "parts"))
        else:
            torch.empty((), dtype=torch.int64, device="cpu").random_()

    @staticmethod
    def name_of(states: list[torch.Tensor]) -> int:
        """A hash of the CPU generator's state."""
        return xxhash.xxh3_64_intdigest(states[0].numpy().tobytes()) >> 1

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """A block in which all ranks draw the same numbers, also under `exact=False`."""
        batch = self._current.batch
        with contextlib.nullcontext() if self._exact or batch is None else self._current.using(None):
            yield

    @contextlib.contextmanager
    def without_batch(self) -> Iterator[None]:
        """Key the draws of a forward on sharded rows whose loop is over. Other draws would gather them."""
        stream.seed(self.name_of(states := self.states()))
        first = stream.position()
        try:
            yield
        finally:
            drew = stream.position() != first
            self.restore(states)
            if drew:
                torch.empty((), dtype=torch.int64, device="cpu").random_()
