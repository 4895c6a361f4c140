"""A random state for each virtual GPU, apart from the CPU's.

Each is a CPU generator, so after the same seed a virtual GPU draws what the CPU would.
"""

import functools
import hashlib
import threading
from typing import Any

import torch

from onemesh._torch.operators import overloads
from onemesh._torch.patches import Patches
from onemesh.tensor.random import stream
from onemesh.tools.virtual_gpu.device_rules import misplaced
from onemesh.tools.virtual_gpu.labels import HOST, Label, no_torch_function, on_gpu
from onemesh.tools.virtual_gpu.virtual_machine import DEVICES, DeviceTypeError, machine

_Generator = torch._C.Generator
# Python functions, whose names no operator has.
_DRAWING = frozenset(
    "dropout1d dropout2d dropout3d multi_head_attention_forward gumbel_softmax kaiming_uniform_ "  # noqa: SIM905
    "fractional_max_pool2d fractional_max_pool3d fractional_max_pool2d_with_indices "
    "fractional_max_pool3d_with_indices svd_lowrank pca_lowrank".split()
)
_PHILOX_BYTES = 16
_swap = threading.RLock()


class GpuGenerator(_Generator):
    """`torch.Generator("cuda")`."""

    _device: torch.device

    def __new__(cls, device: torch.device) -> "GpuGenerator":
        self = super().__new__(cls)
        self._device = device
        return self

    def __init__(self, device: torch.device) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return GpuGenerator, (self._device,), self.get_state()

    def __setstate__(self, state: Any) -> None:
        self.set_state(state)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def set_state(self, new_state: torch.Tensor) -> Any:
        """Takes a real GPU's state too, a seed and an offset, and reseeds from it."""
        _check_state(new_state)
        with no_torch_function():
            if new_state.numel() == _PHILOX_BYTES:
                return self.manual_seed(int.from_bytes(_digest(new_state), "little"))
        return super().set_state(new_state)


class _AnyGenerator(type(_Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _Generator)


class Generator(_Generator, metaclass=_AnyGenerator):
    """Stands in for `torch.Generator`."""

    def __new__(cls, device: Any = "cpu") -> Any:
        device = torch.device(device)
        return GpuGenerator(device) if device.type == "cuda" and machine.count else _Generator(device)


def _digest(state: torch.Tensor) -> bytes:
    return hashlib.blake2b(state.numpy().tobytes(), digest_size=8).digest()


def _check_state(state: Any) -> None:
    with no_torch_function():
        if isinstance(state, torch.Tensor) and on_gpu(state):
            hint = "random states stay on the CPU: call .cpu() on it, or load with map_location='cpu'"
            misplaced("RNG state must be a torch.ByteTensor", state, hint, DeviceTypeError)


@functools.cache
def draws(name: str) -> bool:
    """Whether torch's function of that name may draw random numbers."""
    return name in _DRAWING or any(torch.Tag.nondeterministic_seeded in op.tags for op in overloads(name))


def draw(label: Label | None, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `func`, which draws on the CPU, with the random state of the place that `label` names."""
    generator = kwargs.get("generator")
    if label is not None and generator is not None:
        wanted = DEVICES[label.place].type
        if generator.device.type != wanted:
            machine.fault(
                f"Expected a '{wanted}' device type for generator but found '{generator.device.type}'",
                "make the generator on the device of the tensor: torch.Generator(device)",
            )
    on_cpu = stream.counts_on_cpu and stream.is_keyed()
    if label is None or label.place == HOST or generator is not None or on_cpu:
        return func(*args, **kwargs)
    host, gpu = torch.default_generator, torch.cuda.default_generators[label.place]
    with _swap:  # dropout and others take no generator
        saved, loaded = host.get_state(), gpu.get_state()
        host.set_state(loaded)
        try:
            return func(*args, **kwargs)
        finally:
            # A DTensor's function draws nothing itself: a call within it has advanced the GPU's state.
            if not torch.equal(drawn := host.get_state(), loaded):
                _Generator.set_state(gpu, drawn)
            host.set_state(saved)


def philox_state(offset: int = 0) -> torch.Tensor:
    """The current GPU's state as DTensor reads it: a seed and an offset."""
    with no_torch_function():
        state = torch.cuda.default_generators[machine.thread.gpu].get_state()
        return torch.frombuffer(bytearray(_digest(state) + offset.to_bytes(8, "little")), dtype=torch.uint8)


def new_generators(count: int) -> tuple[GpuGenerator, ...]:
    """The default generators of `count` GPUs, with the seed that `torch.manual_seed` last gave."""
    generators = tuple(GpuGenerator(device) for device in DEVICES[:count])
    for generator in generators:
        generator.manual_seed(torch.initial_seed())
    return generators


def _set_rng_state(original: Any, new_state: torch.Tensor) -> None:
    """The CPU's generator refuses a state that is on a GPU, but cannot see a label."""
    _check_state(new_state)
    original(new_state)


def install(patches: Patches) -> None:
    """torch's own class makes no generator for a GPU that is not there."""
    patches.set(torch, Generator=Generator)
    patches.wrap(torch, "set_rng_state", _set_rng_state)
    patches.wrap(torch.random, "set_rng_state", _set_rng_state)
