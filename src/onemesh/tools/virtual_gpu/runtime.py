"""What `torch.cuda`, `torch.accelerator` and cuDNN's queries answer on a virtual machine."""

import collections
import dataclasses
import functools
import itertools
import time
from typing import Any

import torch
import torch.cuda.nccl

from onemesh._torch.patches import Patches
from onemesh.tools.virtual_gpu import arrivals
from onemesh.tools.virtual_gpu.labels import HOST, no_torch_function
from onemesh.tools.virtual_gpu.virtual_machine import DEVICES, machine

_MEMORY = 80 << 30
_CUDA = torch.device("cuda")
_stream_ids = itertools.count(1)


@dataclasses.dataclass(frozen=True)
class VirtualGpuProperties:
    """A virtual GPU's data sheet: an A100's, so that scripts choose bf16 and TF32 as they would there."""

    uuid: str
    pci_bus_id: int
    name: str = "onemesh virtual GPU"
    major: int = 8
    minor: int = 0
    total_memory: int = _MEMORY
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 48 << 10
    shared_memory_per_block_optin: int = 163 << 10
    shared_memory_per_multiprocessor: int = 164 << 10
    L2_cache_size: int = 40 << 20
    clock_rate: int = 1_410_000
    memory_clock_rate: int = 1_593_000
    memory_bus_width: int = 5120
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0
    gcnArchName: str = "onemesh virtual GPU"


def _place(device: Any) -> int:
    place = machine.locate(device)
    return machine.thread.guess if place is None else place


class Stream:
    """Stands in for `torch.cuda.Stream` and `torch.Stream`. All work is done at once, so it queues none."""

    def __init__(
        self, device: Any = None, priority: int = 0, *, stream_id: int | None = None, **ids: int
    ) -> None:
        self.device_index = _place(ids.get("device_index", device))
        self.device = DEVICES[self.device_index]
        self.device_type = int(self.device_index != HOST)
        self.stream_id = next(_stream_ids) if stream_id is None else stream_id
        self.cuda_stream = self.native_handle = self.stream_id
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
        machine.mark(self.stream_id, getattr(event, "mark", None))

    def wait_stream(self, stream: "Stream") -> None:
        machine.mark(self.stream_id, machine.mark(stream.stream_id))

    def synchronize(self) -> None:
        machine.mark(None, machine.mark(self.stream_id))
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
        self.mark = None

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or current_stream()
        self._time, self.device = time.perf_counter(), stream.device
        self._copies, self.mark = machine.copies, machine.mark(stream.stream_id)

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._time - self._time) * 1000

    def wait(self, stream: Stream | None = None) -> None:
        machine.mark(machine.stream_id() if stream is None else stream.stream_id, self.mark)

    def synchronize(self) -> None:
        machine.mark(None, self.mark)
        arrivals.wait(self._copies)

    def query(self) -> bool:
        arrivals.wait(self._copies)
        return True


def default_stream(device: Any = None) -> Stream:
    return Stream(device, stream_id=0)


def current_stream(device: Any = None) -> Stream:
    return machine.thread.streams.get(_place(device)) or default_stream(device)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:  # its GPU becomes the current one too
        machine.thread.streams[stream.device_index] = stream
        machine.select(stream.device_index)


def _properties(index: int) -> VirtualGpuProperties:
    gpu = machine.visible()[index]
    return VirtualGpuProperties(uuid=f"00000000-0000-0000-0000-{gpu:012d}", pci_bus_id=gpu)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _answer(value: Any) -> Any:
    return lambda *args, **kwargs: value


def _refuse(what: str) -> type:
    """A class, since libraries name it in annotations, that cannot be called."""
    return type("NotRehearsed", (), {"__new__": lambda *args, **kwargs: machine.limit(what)})


def _device_count() -> int:
    return len(machine.visible())


def _current_device() -> int:
    return machine.thread.gpu


def _synchronize(device: Any = None) -> None:
    machine.locate(device)
    machine.mark(None, machine.mark(machine.stream_id()))
    arrivals.wait()


def _group_by_device(original: Any, lists: Any, with_indices: bool = False) -> Any:
    """Optimizers and clipping sort tensors by device in C++, which sees only the CPU."""
    with no_torch_function():
        places = [machine.place_of(tensor) for tensor in lists[0]]
    grouped = {}
    for place in dict.fromkeys(places):
        chosen = [index for index, found in enumerate(places) if found == place]
        parts = [[tensors[index] for index in chosen] if len(tensors) else [] for tensors in lists]
        for (_, dtype), (members, indices) in original(parts, with_indices).items():
            grouped[members[0][0].device, dtype] = (members, [chosen[index] for index in indices])
    return grouped or original(lists, with_indices)


def _install_cuda(patches: Patches) -> None:
    """`torch.cuda` would ask CUDA's driver, which is not there."""
    functions = {
        "is_available": lambda: _device_count() > 0,
        "device_count": _device_count,
        "current_device": _current_device,
        "synchronize": _synchronize,
        "_lazy_init": machine.start,
        "_lazy_call": lambda call, **kwargs: call(),
        "_is_in_bad_fork": machine.in_bad_fork,
        "_exchange_device": machine.select,
        "_maybe_exchange_device": machine.select,
        "get_arch_list": _answer(["sm_80"]),
        "can_device_access_peer": _answer(True),
        "is_current_stream_capturing": _answer(False),
        "Stream": Stream,
        "Event": Event,
        "current_stream": current_stream,
        "default_stream": default_stream,
        "set_stream": set_stream,
        "empty_cache": arrivals.wait,
        "mem_get_info": _answer((_MEMORY, _MEMORY)),
        "memory_stats": lambda device=None: collections.defaultdict(int),
        "memory_summary": _answer("A rehearsal does not measure GPU memory."),
        "memory_snapshot": lambda *args, **kwargs: [],
        "get_allocator_backend": _answer("native"),
        "get_per_process_memory_fraction": _answer(1.0),
        **dict.fromkeys(("utilization", "memory_usage", "device_memory_used", "temperature"), _answer(0)),
        **dict.fromkeys(("power_draw", "clock_rate", "get_sync_debug_mode"), _answer(0)),
        **dict.fromkeys(("ipc_collect", "set_sync_debug_mode", "_sleep"), _nothing),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_accumulated_memory_stats"), _nothing),
        **dict.fromkeys(("reset_max_memory_allocated", "reset_max_memory_cached"), _nothing),
        **dict.fromkeys(("set_per_process_memory_fraction", "_record_memory_history"), _nothing),
        **dict.fromkeys(
            ("CUDAGraph", "make_graphed_callables", "graph_pool_handle"), _refuse("A CUDA graph")
        ),
        **dict.fromkeys(
            ("cudart", "ExternalStream", "MemPool"), _refuse("A direct call to the CUDA runtime")
        ),
    }
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
        patches.set(module, **{name: value for name, value in functions.items() if hasattr(module, name)})
    patches.set(torch.cuda, _get_device_properties=_properties)
    patches.set(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing, mark=_nothing)
    patches.set(torch.cuda.nvtx, range_start=_answer(0), range_end=_nothing)
    patches.set(torch.cuda.profiler, start=_nothing, stop=_nothing)
    patches.set(torch.cuda.nccl, version=_answer((2, 28, 9)), is_available=_answer(False))
    patches.set(torch._C, _cuda_setDevice=machine.select, _cuda_clearCublasWorkspaces=_nothing)
    patches.set(torch.version, cuda=torch.version.cuda or "12.8", hip=None)


def _install_accelerator(patches: Patches) -> None:
    """`torch.accelerator` asks C++, which knows of no accelerator."""
    patches.set(torch, Stream=Stream, Event=Event)
    patches.set(torch.Tensor, record_stream=_nothing)
    patches.set(
        torch._C,
        _get_accelerator=_answer(_CUDA),
        _accelerator_getAccelerator=_answer(_CUDA),
        _accelerator_getDeviceIndex=_current_device,
        _accelerator_setDeviceIndex=machine.select,
        _accelerator_exchangeDevice=machine.select,
        _accelerator_maybeExchangeDevice=machine.select,
        _accelerator_getStream=current_stream,
        _accelerator_setStream=set_stream,
        _accelerator_synchronizeDevice=_synchronize,
        _accelerator_isAllocatorInitialized=_answer(False),
        _accelerator_emptyHostCache=_nothing,
        _accelerator_getMemoryInfo=_answer((_MEMORY, _MEMORY)),
    )
    # Without an argument it answers with the accelerator's module, and remembers that.
    patches.set(torch, get_device_module=functools.partial(torch.get_device_module.__wrapped__))


def install(patches: Patches) -> None:
    """Scripts choose their kernels by what `torch.backends` says that the build has."""
    _install_cuda(patches)
    _install_accelerator(patches)
    patches.set(torch.backends.cuda, is_built=_answer(True))
    # `is_acceptable` leads to cuDNN's own calls, such as the flattening of an LSTM's weights.
    patches.set(torch.backends.cudnn, is_available=_answer(True), version=_answer(91002))
    patches.set(torch.backends.cudnn, is_acceptable=_answer(False))
    # A script may allow only fused attention kernels that the CPU lacks, so its wish is only noted.
    patches.set(torch._C, _set_sdp_use_math=lambda allowed: setattr(machine, "math_attention", allowed))
    patches.wrap(torch._C, "_group_tensors_by_device_and_dtype", _group_by_device)
