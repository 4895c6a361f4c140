"""CUDA's rules on mixing devices, with its error texts and a hint for each.

A rule checks a call's inputs and returns the label of its result. tests/tools/virtual_gpu/test_rules.py holds
an example of each, and runs them on real GPUs too.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from onemesh._torch.operators import overloads, schema
from onemesh.errors import DeviceMismatchError, Error
from onemesh.tools.virtual_gpu import blame
from onemesh.tools.virtual_gpu.labels import HOST, Label, label_of, name_of, tensors_in
from onemesh.tools.virtual_gpu.virtual_machine import machine

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Rule = Callable[[str, Args, Kwargs], Label | None]

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_SAME = "Expected all tensors to be on the same device, but"
# Functions that CUDA checks under another name: that kernel, and its arguments in its own order, each
# with the position that it has in the function.
_KERNELS = {
    "linear": ("addmm", {"self": 2, "mat1": 0, "mat2": 1}),
    "matmul": ("mm", {"self": 0, "mat2": 1}),
    "embedding": ("index_select", {"self": 1, "index": 0}),
    "cross_entropy": ("nll_loss_forward", {"self": 0, "target": 1}),
    "nll_loss": ("nll_loss_forward", {"self": 0, "target": 1}),
    "layer_norm": ("native_layer_norm", {"input": 0}),
    "cat": ("cat", {"tensors": 0}),
    "stack": ("cat", {"tensors": 0}),
}


def type_name(tensor: torch.Tensor) -> str:
    """What `tensor.type()` says, such as `torch.cuda.FloatTensor`."""
    name: str = tensor.type()
    return name if machine.place_of(tensor) == HOST else name.replace("torch.", "torch.cuda.", 1)


def where(tensor: torch.Tensor) -> str:
    """`cpu` or `cuda:1`."""
    return name_of(machine.place_of(tensor))


def misplaced(
    message: str, tensor: torch.Tensor, hint: str | None = None, error: type[Error] = DeviceMismatchError
) -> NoReturn:
    """Raise `message` about a tensor that is on the wrong device, with its attribute and its call site."""
    label = label_of(tensor)
    made_at = blame.show(label.origin) if label else None
    attribute, registered = blame.attribute_of(tensor) or (None, False)
    if hint is None:
        hint = _advice(machine.place_of(tensor), attribute, registered)
    known = [f"is {attribute}"] * bool(attribute) + [f"was made at {made_at}"] * bool(made_at)
    if known:
        hint = f"the tensor on {where(tensor)} {' and '.join(known)}; {hint}"
    machine.fault(message, hint, error, made_at=made_at, attribute=attribute)


def _advice(place: int, attribute: str | None, registered: bool) -> str:
    if blame.state_stayed_behind():
        return (
            "the optimizer's state stayed behind when the model moved; "
            "move the model first, then make the optimizer and load its state"
        )
    if place != HOST and blame.in_replica():
        if attribute is None or registered:
            return "each replica runs on its own GPU; take the device from its input, in place of a fixed one"
        return "DataParallel copies only parameters and buffers to each GPU; use register_buffer"
    if place != HOST:
        return "take the device from a tensor at hand, or from LOCAL_RANK, in place of a fixed one"
    if attribute is None:
        return "make it with device=, or move it with .to(device)"
    if registered:
        return "its module was never moved; call .to(device) on it"
    return (
        "model.to() moves only parameters, buffers and submodules; "
        "use register_buffer or nn.ModuleList, or make it on the device"
    )


def _mismatch(name: str, args: Any, first: torch.Tensor, other: torch.Tensor, pointwise: bool) -> NoReturn:
    """Raise what CUDA raises when the function `name` gets `first` and `other` on different devices."""
    one, two = machine.place_of(first), machine.place_of(other)
    if name.startswith("conv") and HOST in (one, two):
        kind = "bias" if len(args) > 2 and other is args[2] else "weight"
        text = f"Input type ({type_name(first)}) and {kind} type ({type_name(other)}) should be the same"
    elif name in RECURRENT:
        kind = "hidden" if any(state is other for state in tensors_in(args[1:2])) else "parameter"
        text = (
            f"Input and {kind} tensors are not at the same device, "
            f"found input tensor at {where(first)} and {kind} tensor at {where(other)}"
        )
    elif name in ("masked_fill", "masked_fill_") and other.dim():
        text = (
            "expected self and mask to be on the same device, "
            f"but got mask on {where(other)} and self on {where(first)}"
        )
    else:
        checked = None if pointwise else _checked_argument(name, args)
        devices = (other, first) if one == HOST else (first, other)
        text = checked or f"{_SAME} found at least two devices, {where(devices[0])} and {where(devices[1])}!"
    misplaced(text, first if one == HOST or two == machine.thread.gpu else other)


def _checked_argument(name: str, args: Any) -> str | None:
    """The text of the check in CUDA's generated wrappers, which names an argument of the schema."""
    kernel, positions = _KERNELS.get(name, (name, {}))
    if not positions:
        operator = getattr(getattr(torch.ops.aten, name, None), "default", None)
        arguments = schema(operator).arguments if operator else []
        positions = {argument.name: index for index, argument in enumerate(arguments)}
    common = None
    for argument, position in positions.items():
        for tensor in filter(label_of, tensors_in(args[position : position + 1])):
            common = common or where(tensor)
            if where(tensor) != common:
                return (
                    f"{_SAME} got {argument} is on {where(tensor)}, different from other tensors on "
                    f"{common} (when checking argument in method wrapper_CUDA_{kernel})"
                )
    return None


def _inputs(args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    return tensors_in((*args, *kwargs.values()) if kwargs else args)


def _agree(
    name: str,
    args: Args,
    tensors: list[torch.Tensor],
    exempt: Callable[[torch.Tensor, int], bool] = lambda tensor, place: False,
    pointwise: bool = False,
) -> Label | None:
    """The label that all tensors share, leaving out the 0-dim ones that are `exempt`."""
    labels = [label_of(tensor) for tensor in tensors]
    first = labels[0] if labels else None
    if first is not None:
        for label in labels:
            if label is None or label[0] != first[0]:
                break
        else:
            return first
    chosen, holder = None, None
    for tensor, label in zip(tensors, labels, strict=True):
        if label is None or (tensor.dim() == 0 and exempt(tensor, label.place)) or tensor.is_meta:
            continue
        if chosen is None or holder is None:
            chosen, holder = label, tensor
        elif label.place != chosen.place:
            _mismatch(name, args, holder, tensor, pointwise)
    return chosen or next((label for label in labels if label and label.place != HOST), None)


def elementwise(name: str, args: Args, kwargs: Kwargs) -> Label | None:
    """TensorIterator's rule: one device, but for 0-dim CPU tensors that are only read."""
    in_place = name.startswith("__i") if name.endswith("__") else name.endswith("_")
    written = args[0] if in_place and args else kwargs.get("out")
    return _agree(
        name, args, _inputs(args, kwargs), lambda tensor, place: place == HOST and tensor is not written, True
    )


def same(name: str, args: Args, kwargs: Kwargs) -> Label | None:
    """One device, but for 0-dim tensors after the first: they may stand for numbers, from anywhere."""
    tensors = _inputs(args, kwargs)
    return _agree(name, args, tensors, lambda tensor, place: place == HOST or tensor is not tensors[0])


def strict(name: str, args: Args, kwargs: Kwargs) -> Label | None:
    """One device, without exception."""
    return _agree(name, args, _inputs(args, kwargs))


def first(name: str, args: Args, kwargs: Kwargs) -> Label | None:
    """The result goes where the first tensor is. The others give sizes or values, from anywhere."""
    if args and isinstance(args[0], torch.Tensor):
        return label_of(args[0])
    tensors = _inputs(args, kwargs)
    return label_of(tensors[0]) if tensors else None


def unary(name: str, args: Args, kwargs: Kwargs) -> Label | None:
    """An operator with one tensor input: as `first`, and an `out` is with that input."""
    return same(name, args[:1], {"out": kwargs["out"]}) if "out" in kwargs else first(name, args, kwargs)


def any_gpu(name: str, args: Args, kwargs: Kwargs) -> Label | None:
    """No rule is known, so nothing is checked: the result goes to a GPU if an input is on one."""
    labels = [label_of(tensor) for tensor in _inputs(args, kwargs)]
    found = next((label for label in labels if label and label.place != HOST), None)
    return found or (labels[0] if labels and all(labels) else None)


def factory(name: str, args: Args, kwargs: Kwargs) -> Label | None:
    """Without `device=`, a new tensor is on the CPU, even if its size is a GPU tensor."""
    out = kwargs.get("out")
    return label_of(out) if isinstance(out, torch.Tensor) else machine.label(HOST)


def normal(name: str, args: Args, kwargs: Kwargs) -> Label | None:
    """`torch.normal` is a factory when its mean and deviation are numbers."""
    return (same if _inputs(args, kwargs) else factory)(name, args, kwargs)


def conversion(name: str, args: Args, kwargs: Kwargs) -> Label | None:
    """`torch.tensor` keeps a tensor's device. All other data, lists of GPU tensors too, lands on the CPU."""
    data = args[0] if args else kwargs.get("data", kwargs.get("obj"))
    return label_of(data) if isinstance(data, torch.Tensor) else machine.label(HOST)


def indexed(name: str, args: Args, kwargs: Kwargs) -> Label | None:
    """Indices are on the CPU or with the indexed tensor. Values put at tensor indices are with it."""
    label = label_of(args[0])
    index = args[1] if len(args) > 1 else kwargs.get("indices")
    if label is None or isinstance(index, (int, slice)):
        return label
    # A list holds numbers, and a 0-dim tensor is read as one.
    parts: Any = index if isinstance(index, tuple) or name.startswith("index_put") else (index,)
    indices = [part for part in parts if isinstance(part, torch.Tensor) and part.dim()]
    for part in indices:
        if (found := label_of(part)) and found.place not in (HOST, label.place):
            misplaced(
                "indices should be either on cpu or on the same device as the indexed tensor "
                f"({where(args[0])})",
                args[0] if label.place == HOST else part,
            )
    value = args[2] if len(args) > 2 else kwargs.get("values")
    if indices and isinstance(value, torch.Tensor) and value.numel() > 1:
        _agree(name, args, [args[0], value], pointwise=True)
    return label


def recurrent(name: str, args: Args, kwargs: Kwargs) -> Label | None:
    """As `same`, but the batch sizes of a packed sequence stay on the CPU."""
    packed = len(args) > 1 and isinstance(args[1], torch.Tensor) and args[1].dtype == torch.int64
    return same(name, (args[0], *args[2:]) if packed else args, kwargs)


def multi_tensor(name: str, args: Args, kwargs: Kwargs) -> Label | None:
    """Fused optimizers: their tensors share a device, but for counters and scales."""
    tensors = [tensor for tensor in _inputs(args, kwargs) if tensor.dim()]
    return _agree(name, (), tensors, pointwise=True)


_BY_NAME: dict[Rule, str] = {
    elementwise: "where masked_fill masked_fill_ floor_divide floor_divide_ isclose allclose rsub max min "
    "multiply divide subtract true_divide not_equal greater less greater_equal less_equal "
    "mse_loss l1_loss smooth_l1_loss huber_loss",
    strict: "cat concat concatenate stack hstack vstack",
    first: "copy_ fill_ fill view_as expand_as reshape_as resize_as_ resize_as set_ new new_tensor ctc_loss "
    "tensor_split pad_sequence pad interpolate split unflatten __deepcopy__ __contains__ module_load",
    any_gpu: "broadcast_tensors atleast_1d atleast_2d atleast_3d sparse_coo_tensor sparse_csr_tensor "
    "sparse_csc_tensor sparse_compressed_tensor nested_tensor",
    same: "_sparse_mm _sparse_addmm _sparse_sparse_matmul",
    normal: "normal",
    conversion: "tensor as_tensor asarray",
    indexed: "__getitem__ __setitem__ index_put index_put_",
    recurrent: " ".join(RECURRENT),
    multi_tensor: "_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_ "
    "_amp_foreach_non_finite_check_and_unscale_",
}
_RULES = {name: rule for rule, names in _BY_NAME.items() for name in names.split()}


def rule_for(name: str) -> Rule:
    """The rule of torch's function or method `name`: from the table, or else from the schema."""
    if name in _RULES:
        return _RULES[name]
    if name.startswith("__"):
        return elementwise
    if name.startswith("_"):  # torch's own helpers keep sizes and offsets on the CPU as they please
        return any_gpu
    operators = overloads(name)
    if not operators:
        return same
    inputs = [[arg for arg in schema(operator).arguments if not arg.is_out] for operator in operators]
    if any(arg.name == "device" for args in inputs for arg in args):
        return first if name.startswith("new_") or name.endswith("_like") else factory
    signatures = [" ".join(str(arg.type) for arg in args) for args in inputs]
    if all(types.count("Tensor") < 2 and "List[Tensor" not in types for types in signatures):
        return unary
    return elementwise if any(torch.Tag.pointwise in operator.tags for operator in operators) else same
