"""Hooks into a step. A lower layer of onemesh calls a higher one in no other way."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, ParamSpec

import torch
from torch import nn

from onemesh.step.current.batch import Batch

P = ParamSpec("P")


class Event(Generic[P]):
    """A list of hooks. Calling it calls them, in the order in which they were added."""

    def __init__(self) -> None:
        self.listeners: list[Callable[P, object]] = []

    def listen(self, listener: Callable[P, object]) -> Callable[[], None]:
        """Add a listener. The result removes it."""
        self.listeners.append(listener)
        return lambda: self.listeners.remove(listener)

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """A block in which no listener is called."""
        listeners, self.listeners = self.listeners, []
        try:
            yield
        finally:
            self.listeners = listeners

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for listener in self.listeners:
            listener(*args, **kwargs)


class Loss(NamedTuple):
    """The batch's loss, if backward began at one number, and the `weight` that the script gave."""

    mean: torch.Tensor | None
    weight: Any


class Events:
    """The events of one Run.

    Attributes:
        model_placed: The module, once it is on the device.
        batch_given: A batch of a loader or of `split`, with its data. A loader that makes microbatches
            tells of the batch with no data.
        part_given: A microbatch, with its data.
        values_reduced: `sum` or `mean`, with its result.
        loss_reduced: `.grad` has the whole batch's gradient.
        optimizer_steps: An optimizer is about to step. Twice, if it calls its base class's `step`.
        optimizer_stepped: It has done so.
    """

    def __init__(self) -> None:
        self.model_placed: Event[nn.Module] = Event()
        self.batch_given: Event[Batch, Any] = Event()
        self.part_given: Event[Batch | None, Any] = Event()
        self.values_reduced: Event[str, Any] = Event()
        self.loss_reduced: Event[Loss] = Event()
        self.optimizer_steps: Event[torch.optim.Optimizer] = Event()
        self.optimizer_stepped: Event[torch.optim.Optimizer] = Event()
