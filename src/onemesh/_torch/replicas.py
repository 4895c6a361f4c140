"""Copy a module's structure for another device, as `nn.DataParallel` does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def replica_of(root: nn.Module, copy_of: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """Copy a module as torch's `replicate` does, whose replicas however have empty `parameters()`.

    Each submodule is a shallow copy that holds `copy_of` each parameter and buffer.
    """
    twins: dict[nn.Module, Any] = {module: module._replicate_for_data_parallel() for module in root.modules()}
    for module, twin in twins.items():
        for name, child in module._modules.items():
            twin._modules[name] = None if child is None else twins[child]
        for name, parameter in module._parameters.items():
            twin._parameters[name] = None if parameter is None else copy_of(parameter)
        for name, buffer in module._buffers.items():
            twin._buffers[name] = None if buffer is None else copy_of(buffer)
        if isinstance(twin, nn.RNNBase):  # it keeps a second list of its weights
            twin._flat_weights = [getattr(twin, name, None) for name in twin._flat_weights_names]
        for name, value in vars(module).items():  # methods that were bound to the instance
            if (owner := getattr(value, "__self__", None)) is module and hasattr(value, "__func__"):
                vars(twin)[name] = value.__func__.__get__(twins[owner])
        twin._compiled_call_impl = None  # it would call the original
    replica: nn.Module = twins[root]
    return replica
