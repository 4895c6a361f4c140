"""Virtual GPUs for tests. With onemesh installed, pytest has a fixture `virtual_gpus` too."""

import contextlib
import tempfile
from collections.abc import Iterator

from onemesh.tools.rehearsal.events import EventLog, Process
from onemesh.tools.rehearsal.findings import Finding
from onemesh.tools.rehearsal.in_process import check_count, session
from onemesh.tools.rehearsal.verdict import assess

__all__ = ["Finding", "VirtualGpus", "virtual_gpus"]


class VirtualGpus:
    """What happened on the GPUs of a `virtual_gpus` block, so far or by its end.

    Attributes:
        count: The number of GPUs.
    """

    def __init__(self, count: int, events: EventLog) -> None:
        self.count, self._events = count, events
        self._final: list[Process] | None = None

    def _processes(self) -> list[Process]:
        return self._events.read() if self._final is None else self._final

    @property
    def usage(self) -> dict[int | None, list[int]]:
        """The GPUs that each rank put tensors on. The key is None for processes that are no rank."""
        used: dict[int | None, set[int]] = {}
        for process in self._processes():
            used.setdefault(process.rank, set()).update(process.gpus)
        return {rank: sorted(gpus) for rank, gpus in used.items() if gpus}

    @property
    def findings(self) -> list[Finding]:
        """What `onemesh rehearse` would report, beside the exceptions that were raised in the block."""
        return assess(self._processes(), self.count).findings


@contextlib.contextmanager
def virtual_gpus(n: int = 2) -> Iterator[VirtualGpus]:
    """Give torch `n` virtual GPUs for the length of a `with` block, and then leave it as it was.

    Tensors on them hold real values, computed on the CPU, and raise CUDA's errors where CUDA would.
    Threads and Python processes started in the block have them too. After it, those tensors are CPU tensors.
    It is no sandbox, as that of `onemesh rehearse` is: a test's files are its own, and are written as usual.

    Args:
        n: The number of GPUs.

    Returns:
        A context manager, whose value tells which rank used which GPU.

    Example:
        ```py
        with om.testing.virtual_gpus(2):
            model = Net().to("cuda:1")
            model(torch.randn(4, 8, device="cuda:1"))  # raises if Net keeps a tensor on the CPU
        ```
    """
    from onemesh.tools.virtual_gpu.mode import label_existing_tensors

    check_count(n)
    with tempfile.TemporaryDirectory(prefix="onemesh-rehearsal-", ignore_cleanup_errors=True) as folder:
        events = EventLog(folder)
        gpus = VirtualGpus(n, events)
        label_existing_tensors()
        try:
            with session(n, events):
                yield gpus
        finally:
            gpus._final = events.read()
