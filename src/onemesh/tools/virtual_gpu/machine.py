"""The virtual machine's state: its GPUs, the current one, and who is told what happens on them."""

import os
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from onemesh._util import callsite
from onemesh.errors import DeviceMismatchError, Error, UnavailableError, UnimplementedError
from onemesh.tools.limits import LIMIT_HINT, MAX_GPUS
from onemesh.tools.virtual_gpu.blame import show
from onemesh.tools.virtual_gpu.labels import HOST, Label, label_of, unseen

Witness = Callable[[dict[str, Any]], None]

# Indexed by place: HOST is -1, the last.
DEVICES = [*(torch.device("cuda", index) for index in range(MAX_GPUS)), torch.device("cpu")]
# What a tensor of unknown place answers. They equal DEVICES, and are told from them by identity, so that
# `torch.zeros(n, device=unknown.device)` is of unknown place too.
GUESSES = [torch.device(str(device)) for device in DEVICES]
_GUESS_IDS = frozenset(map(id, GUESSES))


class DeviceTypeError(DeviceMismatchError, TypeError):
    """A device fault for which CUDA raises TypeError."""


class DeviceValueError(DeviceMismatchError, ValueError):
    """A device fault for which CUDA raises ValueError."""


class PerThread(threading.local):
    """What CUDA keeps for each thread."""

    def __init__(self) -> None:
        self.gpu = 0
        self.streams: dict[int, Any] = {}
        # The likeliest place of an unlabelled tensor: during backward, that of the loss.
        self.guess = HOST
        # Where the call that is running puts its result, if that is known.
        self.making: int | None = None
        # Whether it is unpickling an object from another rank.
        self.receiving = False


class Machine:
    """The virtual GPUs of this process. `count` is 0 while there are none."""

    def __init__(self, count: int = 0, witness: Witness = lambda event: None) -> None:
        self.count, self.witness = count, witness
        self.thread = PerThread()
        self.starter: int | None = None
        # How many non-blocking copies to the host have started, and for how many the host has waited.
        self.copies = self.arrived = 0
        self.plain_attention = True  # whether the script allows torch's math kernel
        self._visible: list[int] = []
        self._told: set[tuple[Any, ...]] = set()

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
        """What initializing CUDA does."""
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
        """The place that a `device` argument names; None for `meta` and for a guess."""
        if id(device) in _GUESS_IDS:
            return None
        if isinstance(device, str):
            with unseen():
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
            self.tell_once("use", gpu=self._visible[place], received=self.thread.receiving)
        return label

    def make(self, label: Label | None, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call `func`, and let the kernels beneath it know where its result goes."""
        thread = self.thread
        before = thread.making
        thread.making = before if label is None else label[0]
        try:
            return func(*args, **kwargs)
        finally:
            thread.making = before

    def tell_once(self, event: str, **facts: Any) -> None:
        """Tell the witness, with the user's line, unless this process has told it the same."""
        key = (os.getpid(), event, *facts.values())
        if key not in self._told:
            self._told.add(key)
            self.witness({"event": event, "where": show(callsite.own_line()), **facts})

    def fault(
        self,
        message: str,
        hint: str,
        error: type[Error] = DeviceMismatchError,
        kind: str = "mismatch",
        **facts: Any,
    ) -> NoReturn:
        """Raise CUDA's `message`, and tell the witness what the exception has no room for."""
        where = show(callsite.own_line())
        self.tell_once("fault", kind=kind, message=message, where=where, hint=hint, **facts)
        raise error(message, hint=hint, where=where)

    def limit(self, what: str) -> NoReturn:
        """Refuse what only a real GPU can do."""
        self.fault(f"{what} cannot be rehearsed", LIMIT_HINT, UnimplementedError, "limit")


machine = Machine()
