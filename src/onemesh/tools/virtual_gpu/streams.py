"""Streams and events. A virtual GPU does all work at once, so to wait only says that copies have arrived."""

import itertools
import time
from typing import Any

import torch

from onemesh.tools.virtual_gpu import arrivals
from onemesh.tools.virtual_gpu.labels import HOST
from onemesh.tools.virtual_gpu.machine import DEVICES, machine

_ids = itertools.count(1)


def _place(device: Any) -> int:
    place = machine.locate("cuda" if device is None else device)
    return machine.thread.guess if place is None else place


class Stream:
    """Stands in for `torch.cuda.Stream` and `torch.Stream`."""

    def __init__(
        self, device: Any = None, priority: int = 0, *, stream_id: int | None = None, **ids: int
    ) -> None:
        self.device_index = _place(ids.get("device_index", device))
        self.device = DEVICES[self.device_index]
        self.device_type = int(self.device_index != HOST)
        self.stream_id = self.cuda_stream = self.native_handle = (
            next(_ids) if stream_id is None else stream_id
        )
        self.priority = priority
        self._outer: list[tuple[int, Stream]] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and (self.device, self.stream_id) == (other.device, other.stream_id)

    def __hash__(self) -> int:
        return hash((self.device_index, self.stream_id))

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.stream_id:#x}>"

    def __enter__(self) -> "Stream":
        if self.device_index != HOST:
            self._outer.append((machine.thread.gpu, current_stream(self.device)))
            set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._outer:
            gpu, stream = self._outer.pop()
            set_stream(stream)
            machine.select(gpu)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def synchronize(self) -> None:
        arrivals.wait()

    def query(self) -> bool:
        arrivals.wait()
        return True

    def is_capturing(self) -> bool:
        return False


class Event:
    """Stands in for `torch.cuda.Event` and `torch.Event`. Its times are the CPU's."""

    def __init__(self, *args: Any, enable_timing: bool = False, **options: Any) -> None:
        self._timed = enable_timing or (bool(args) and args[0] is True)
        self._time: float | None = None
        self._copies = 0
        self.device: torch.device | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._time, self.device = time.perf_counter(), (stream or current_stream()).device
        self._copies = machine.copies

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._time - self._time) * 1000

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def synchronize(self) -> None:
        arrivals.wait(self._copies)

    def query(self) -> bool:
        arrivals.wait(self._copies)
        return True


def default_stream(device: Any = None) -> Stream:
    """A GPU's default stream."""
    return Stream(device, stream_id=0)


def current_stream(device: Any = None) -> Stream:
    """This thread's stream on a GPU."""
    return machine.thread.streams.get(_place(device)) or default_stream(device)


def set_stream(stream: Stream | None) -> None:
    """Make a stream, and its GPU, this thread's current one."""
    if stream is not None:
        machine.thread.streams[stream.device_index] = stream
        machine.select(stream.device_index)
