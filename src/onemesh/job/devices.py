"""Where a rank's tensors live, and in which precision it computes."""

import abc
import contextlib
import enum
from typing import Any, TypeVar

import torch

from onemesh._util import pytree
from onemesh.errors import InvalidArgumentError, UnavailableError
from onemesh.job.environment import shared_gpus, who

M = TypeVar("M", bound=torch.nn.Module)


class Precision(str, enum.Enum):
    """The precision of a forward pass. `Precision("BF16")` takes any letter case, and `amp` for fp16."""

    # Its name in 0.1.0, by which `add_safe_globals` must find it in the files of that release.
    __module__ = "onemesh.devices"

    FP32 = "fp32"
    BF16 = "bf16"
    FP16 = "fp16"
    AMP = FP16

    def __str__(self) -> str:
        return self.value

    @classmethod
    def _missing_(cls, value: object) -> "Precision":
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        raise InvalidArgumentError(
            f"precision must be fp32, bf16 or fp16 (also spelled amp), not {value!r}",
            hint="fp32 turns autocast off, so it is also the choice for a float64 model",
        )


HALF_DTYPES = {Precision.BF16: torch.bfloat16, Precision.FP16: torch.float16}


class Device(abc.ABC):
    """A kind of device. `om.Run(device=...)` takes an instance.

    Attributes:
        dist_backend: The torch.distributed back end for tensors on this device.
        device: The `torch.device`.
    """

    dist_backend: str
    device: torch.device

    def module_to_device(self, module: M) -> M:
        """Move a module here, in place."""
        return module.to(self.device)

    def tensor_to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor on this device. The host does not wait for a copy to a GPU."""
        return tensor.to(self.device)

    def nest_to_device(self, data: Any) -> Any:
        """Move all tensors in a pytree here. Other objects move by their own `to`, if they have one."""

        def move(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return self.tensor_to_device(leaf)
            return leaf.to(self.device) if self.device.type != "cpu" and hasattr(type(leaf), "to") else leaf

        # A packed sequence keeps its batch sizes on the CPU.
        return pytree.map_leaves(move, data, lambda node: isinstance(node, torch.nn.utils.rnn.PackedSequence))

    def precision_context(self, precision: Precision | str) -> contextlib.AbstractContextManager[Any]:
        """Autocast to `precision`; for fp32, a context that changes nothing."""
        precision = Precision(precision)
        if precision is Precision.FP32:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, HALF_DTYPES[precision])

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """`{"rng": ...}`: the state of this device's default generator."""

    @abc.abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` gave."""


class DeviceCPU(Device):
    """The CPU, with ranks joined over gloo."""

    dist_backend = "gloo"
    device = torch.device("cpu")

    def state_dict(self) -> dict[str, Any]:
        return {"rng": torch.default_generator.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        torch.default_generator.set_state(state["rng"])


class DeviceGPU(Device):
    """A CUDA GPU, with ranks joined over NCCL. It becomes torch's current GPU.

    Args:
        index: Which of the visible GPUs; by default the local rank's.
    """

    dist_backend = "nccl"

    def __init__(self, index: int | None = None) -> None:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if not count:
            raise UnavailableError(
                f"device 'cuda' needs a GPU, but torch {torch.__version__} sees none",
                hint='use device="auto", try the script with `onemesh rehearse`, or ask `onemesh doctor` why',
            )
        if index is None:
            me = who()
            index = me.gpu(count)
            if index >= count or (count > 1 and me.local_size > count and not shared_gpus()):
                raise UnavailableError(
                    f"{me.local_size} ranks on this machine need a GPU each, but it shows {count}",
                    hint=f'start at most {count} per machine, or pass device="cpu"; on several machines, '
                    "set LOCAL_RANK and LOCAL_WORLD_SIZE",
                )
        if not 0 <= index < count:
            raise UnavailableError(f"GPU {index} was asked for, but this machine shows {count}")
        self.device = torch.device("cuda", index)
        torch.cuda.set_device(self.device)

    def tensor_to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        moved: torch.Tensor = pinned(tensor).to(self.device, non_blocking=True)
        return moved

    def state_dict(self) -> dict[str, Any]:
        return {"rng": torch.cuda.get_rng_state(self.device)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        torch.cuda.set_rng_state(state["rng"], self.device)


def pinned(leaf: Any) -> Any:
    """A tensor, or an object with `pin_memory`, from which a GPU can copy without holding up the host."""
    if not isinstance(leaf, torch.Tensor):
        return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf
    if leaf.device.type != "cpu" or leaf.layout != torch.strided or leaf.requires_grad:
        return leaf
    dense = leaf.is_contiguous() or leaf.is_contiguous(memory_format=torch.channels_last)
    return (leaf if dense or leaf.is_pinned() else leaf.clone()).pin_memory()  # a clone keeps the dims' order


def choose(device: Device | torch.device | str) -> Device:
    """The `Device` that the argument of `om.Run` names."""
    if isinstance(device, Device):
        return device
    name = str(device).lower()
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return DeviceCPU()
    if name in ("auto", "cuda"):
        return DeviceGPU()
    raise InvalidArgumentError(
        f"device must be auto, cpu, cuda or an om.Device, not {device!r}",
        hint="each rank finds its own GPU; choose which are used with `onemesh run --devices 2,3`",
    )
