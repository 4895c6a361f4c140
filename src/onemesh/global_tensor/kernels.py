"""What a rank runs on its pieces, where that is not the operator itself with the same arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh._torch.dtensor import Op
from onemesh.global_tensor import batch_norm, network
from onemesh.global_tensor.calls import base_name
from onemesh.global_tensor.layouts import Layout

Kernel = Callable[[Op, dict[str, Any], Sequence[Layout], Sequence[Any]], Any]
"""Takes the operator, its local arguments by name, and the layouts of its tensors and of its results."""


def kernel_for(op: Op) -> Kernel | None:
    """The kernel that stands in for an operator whose tensors are not all whole."""
    name = base_name(op)
    if name in ("max", "min"):
        return _extreme if op in (torch.ops.aten.max.default, torch.ops.aten.min.default) else None
    return _sized if "upsample_" in name and name.endswith("_backward") else _KERNELS.get(name)


def talks(kernel: Kernel | None) -> bool:
    """Whether a kernel calls other ranks, so that a rank without elements must run it too."""
    return kernel in (batch_norm.forward, batch_norm.backward, _extreme)


def _sized(op: Op, args: dict[str, Any], inputs: Sequence[Layout], outputs: Sequence[Any]) -> Any:
    """An operator that is told its result's shape gets that of the piece."""
    for name in ("size", "input_size", "input_sizes"):
        if name in args:
            args[name] = outputs[0].piece_shape
    if "stride" in args:
        args["stride"] = outputs[0].piece_stride
    return op(**args)


def _group_norm(op: Op, args: dict[str, Any], inputs: Sequence[Layout], outputs: Sequence[Any]) -> Any:
    return op(**{**args, "N": len(args["input"])})


def _convolution_backward(
    op: Op, args: dict[str, Any], inputs: Sequence[Layout], outputs: Sequence[Any]
) -> Any:
    return op(**{**args, "bias_sizes": args["bias_sizes"] and [args["grad_output"].shape[1]]})


def _embedding(op: Op, args: dict[str, Any], inputs: Sequence[Layout], outputs: Sequence[Any]) -> Any:
    """Where the table is split by rows, a rank gives zeros for the indices that others hold."""
    weight, indices, rows, start = args["weight"], args["indices"], inputs[0].shape[0], inputs[0].offsets[0]
    if len(weight) == rows:
        return op(weight, indices)
    mine = indices - start
    # An index outside the whole table stays outside, and raises as on one device.
    elsewhere = ((mine < 0) | (mine >= len(weight))) & (indices >= 0) & (indices < rows)
    return op(weight, mine.masked_fill_(elsewhere, 0)).masked_fill_(elsewhere.unsqueeze(-1), 0)


def _extreme(op: Op, args: dict[str, Any], inputs: Sequence[Layout], outputs: Sequence[Any]) -> Any:
    piece, layout = args["self"], inputs[0]
    mine = op(piece) if piece.numel() else piece.new_zeros(())
    extremes = network.stack(mine, layout.mesh, tuple(range(layout.mesh.ndim)), base_name(op))
    held = [all(start < stop for start, stop in box) for box in layout.holding.boxes]
    return op(extremes if all(held) else torch.stack([e for e, h in zip(extremes, held, strict=True) if h]))


_KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(("expand", "select_backward", "slice_backward", "new_empty_strided"), _sized),
    **dict.fromkeys(("new_empty", "new_zeros", "new_ones", "new_full"), _sized),
    "convolution_backward": _convolution_backward,
    "embedding": _embedding,
    "native_batch_norm": batch_norm.forward,
    "native_batch_norm_backward": batch_norm.backward,
    "native_group_norm": _group_norm,
    "native_group_norm_backward": _group_norm,
}
