"""What CUDA's driver keeps for a process: the visible GPUs, the current one, and whether it has started."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from onemesh._util import callsite
from onemesh.errors import DeviceMismatchError, Error, UnavailableError, UnimplementedError
from onemesh.tools.limits import LIMIT_HINT, MAX_GPUS
from onemesh.tools.virtual_gpu.blame import show
from onemesh.tools.virtual_gpu.labels import HOST, Label, label_of, no_torch_function

Listener = Callable[[dict[str, Any]], None]

# Indexed by place: HOST is -1, the last.
DEVICES = [*(torch.device("cuda", index) for index in range(MAX_GPUS)), torch.device("cpu")]
# The `.device` of a tensor without a label. They equal DEVICES, and are told from them by identity, so that
# `torch.zeros(n, device=unknown.device)` gets no label either.
GUESSES = [torch.device(str(device)) for device in DEVICES]
_GUESS_IDS = frozenset(map(id, GUESSES))


class DeviceTypeError(DeviceMismatchError, TypeError):
    """A device fault for which CUDA raises TypeError."""


class DeviceValueError(DeviceMismatchError, ValueError):
    """A device fault for which CUDA raises ValueError."""


class PerThread(threading.local):
    """The state of one thread.

    Attributes:
        gpu: The current GPU.
        streams: The current stream of each GPU, unless it is the default one.
        guess: The likeliest place of a tensor without a label: during backward, that of the loss.
        result_place: Where the running call puts its result, if that is known.
        receiving: It is unpickling an object from another rank.
    """

    def __init__(self) -> None:
        self.gpu, self.guess, self.receiving = 0, HOST, False
        self.streams: dict[int, Any] = {}
        self.result_place: int | None = None


class Machine:
    """The virtual GPUs of this process.

    Attributes:
        count: 0 while there are none.
        listener: Gets a dict for each event, such as the first use of a GPU, a fault or a collective.
        starter: The process that has initialized CUDA, if one has.
        copies: How many non-blocking copies to the host have started.
        arrived: For how many of them the host has waited.
        math_attention: Whether the script allows `SDPBackend.MATH`.
    """

    def __init__(self, count: int = 0, listener: Listener = lambda event: None) -> None:
        self.count, self.listener = count, listener
        self.thread = PerThread()
        self.starter: int | None = None
        self.copies = self.arrived = 0
        self.math_attention = True
        self._visible: list[int] = []
        self._emitted: set[tuple[Any, ...]] = set()

    def visible(self) -> list[int]:
        """The machine's GPUs that this process sees. As in CUDA, the first use fixes them."""
        if self.starter is not None:
            return self._visible
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        if listed is None:
            return list(range(self.count))
        found = []
        for entry in listed.split(","):
            if not entry.strip().isdecimal() or int(entry) >= self.count:
                break
            found.append(int(entry))
        return found if len(set(found)) == len(found) else []

    def in_bad_fork(self) -> bool:
        """Whether this process was forked from one that had used a GPU."""
        return self.starter is not None and self.starter != os.getpid()

    def start(self) -> None:
        """`torch.cuda.init()`, which sets the flag that `is_initialized` reads."""
        if self.starter is None:
            self._visible = self.visible()
            if not self._visible:
                hint = f"CUDA_VISIBLE_DEVICES hides all {self.count} GPUs"
                self.fault("No CUDA GPUs are available", hint, UnavailableError, "no-such-gpu")
            self.starter = os.getpid()
        elif self.starter != os.getpid():
            self.refuse_fork(
                "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you "
                "must use the 'spawn' start method"
            )
        torch.cuda._initialized = True

    def refuse_fork(self, message: str = "CUDA error: initialization error") -> NoReturn:
        """Raise what a forked process gets for using its parent's GPU."""
        hint = "keep data sets and collate functions on the CPU, and move each batch in the training loop"
        self.fault(message, hint, UnavailableError, "forked")

    def check(self, gpu: int) -> int:
        """Raise as CUDA does unless this process has such a GPU."""
        self.start()
        if not 0 <= gpu < len(self._visible):
            names = "cuda:0" if len(self._visible) == 1 else f"cuda:0 to cuda:{len(self._visible) - 1}"
            self.fault(
                "CUDA error: invalid device ordinal",
                f"cuda:{gpu} was asked for, but this process has {names}; "
                "take the index from LOCAL_RANK, or keep it below torch.cuda.device_count()",
                UnavailableError,
                "no-such-gpu",
            )
        return gpu

    def select(self, gpu: int) -> int:
        """Make a GPU this thread's current one, unless `gpu` is negative. Returns the one before."""
        if gpu < 0:
            return -1
        before, self.thread.gpu = self.thread.gpu, self.check(gpu)
        return before

    def locate(self, device: Any) -> int | None:
        """The place that a `device` argument names, by default the current GPU; None for meta or a guess."""
        if device is None:
            return self.check(self.thread.gpu)
        if id(device) in _GUESS_IDS:
            return None
        if isinstance(device, str):
            with no_torch_function():
                device = torch.device(device)
        if not isinstance(device, torch.device):
            return self.check(int(device))
        if device.type == "cuda":
            return self.check(self.thread.gpu if device.index is None else device.index)
        return HOST if device.type == "cpu" else None

    def place_of(self, tensor: torch.Tensor) -> int:
        """Where the tensor says that it is. Call it beneath the mode."""
        label = label_of(tensor)
        return self.thread.guess if label is None else label.place

    def label(self, place: int) -> Label:
        """The label for a tensor that the user's current line puts at `place`."""
        label = Label(place, callsite.own_line())
        if place != HOST:
            self.emit_once("use", gpu=self._visible[place], received=self.thread.receiving)
        return label

    def run(self, label: Label | None, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call `func`, and let the kernels beneath it know that its result gets `label`."""
        thread = self.thread
        before = thread.result_place
        thread.result_place = before if label is None else label[0]
        try:
            return func(*args, **kwargs)
        finally:
            thread.result_place = before

    def runs_on_gpu(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Inside a kernel: whether it runs for a GPU, by its operands or else by the call that led to it."""
        with no_torch_function():
            label = next(filter(None, map(label_of, tensors)), None)
        place = self.thread.result_place if label is None else label.place
        return (self.thread.guess if place is None else place) != HOST

    def stream_id(self, gpu: int | None = None) -> int:
        """The id of this thread's stream on a GPU, by default on the current one."""
        stream = self.thread.streams.get(self.thread.gpu if gpu is None else gpu)
        return stream.stream_id if stream else 0

    def mark(self, stream: int | None, after: Any = None) -> Any:
        """A point on a stream, or for None on the host, that waits for the earlier mark `after`.

        Virtual GPUs do all work at once, and keep no marks. `onemesh fit` replaces this to time a step.
        """

    def emit_once(self, event: str, **facts: Any) -> None:
        """Give the listener an event with the user's line, unless this process has given it the same."""
        key = (os.getpid(), event, *facts.values())
        if key not in self._emitted:
            self._emitted.add(key)
            self.listener({"event": event, "where": show(callsite.own_line()), **facts})

    def fault(
        self,
        message: str,
        hint: str,
        error: type[Error] = DeviceMismatchError,
        kind: str = "mismatch",
        **facts: Any,
    ) -> NoReturn:
        """Raise CUDA's `message`. The listener also gets the facts that the exception has no room for."""
        where = show(callsite.own_line())
        self.emit_once("fault", kind=kind, message=message, where=where, hint=hint, **facts)
        raise error(message, hint=hint, where=where)

    def limit(self, what: str) -> NoReturn:
        """Refuse what only a real GPU can do."""
        self.fault(f"{what} cannot be rehearsed", LIMIT_HINT, UnimplementedError, "limit")


machine = Machine()
