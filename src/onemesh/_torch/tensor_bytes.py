"""The bytes of a CPU tensor, without a copy."""

import ctypes

import torch


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a dense host tensor, valid while it lives. `numpy()` would forbid it to be resized."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor is one run of bytes in host memory."""
    return (
        tensor.device.type == "cpu" and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    )
