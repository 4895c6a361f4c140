"""The dispatch mode through which every operator passes: it computes what is small, and counts all."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from onemesh._torch.patches import Patches
from onemesh.tools.fit import hollow, kernels, origins, shapes, tracing
from onemesh.tools.fit.gpus import MIB
from onemesh.tools.fit.hollow import Blank
from onemesh.tools.fit.ledger import Ledger, allocation_of, assign
from onemesh.tools.fit.shapes import Outline, Plan, Traits
from onemesh.tools.fit.values import Values
from onemesh.tools.fit.world import Collectives
from onemesh.tools.virtual_gpu import overrides
from onemesh.tools.virtual_gpu.labels import HOST, storage_of, tensors_in, unseen
from onemesh.tools.virtual_gpu.machine import machine

aten = torch.ops.aten
Tensors = list[torch.Tensor]

# A result is computed if its operands have values, and it is small. Larger ones draw on a budget, if they
# may steer the script: whole numbers, and data on the host. The pairs are for floats and whole numbers.
_SMALL, _LARGEST, _BUDGET = (MIB // 4, 4 * MIB), (64 * MIB, 256 * MIB), (384 * MIB, 768 * MIB)
# Their kernels allocate and call other operators, so they are followed inside.
_OPEN = frozenset({"_c10d_functional", "_dtensor", "fsdp"})
# Autograd does these in place, but not under a dispatch mode.
_IN_PLACE_IN_BACKWARD = frozenset(
    {"add", "index_add", "index_put", "scatter", "scatter_add", "masked_scatter"}
)
# Metrics drop ignored labels, and SyncBatchNorm ranks without rows. No tensor that trains takes that size.
_ALL_PASS = ("/torchmetrics/", "/torch/nn/modules/_functions.py")
_NOWHERE = origins.Origin(None, None, None)
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


class Counting(TorchDispatchMode):
    """Runs operators without values, and enters their results in the ledger."""

    def __init__(
        self, ledger: Ledger, values: Values, per_machine: int, refuse: Callable[[str, str], NoReturn]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ledger, self._values, self._refuse = ledger, values, refuse
        self._tracer, self._collective = tracing.Tracer(ledger), Collectives(ledger, per_machine)
        self._budgets = list(_BUDGET)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard against it is slow

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        """Have the mode on in this thread. `with mode:` would set flags that all threads share."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(_FAKE) is not None:  # DTensor learns shapes from whole-size fakes
            return func(*args, **kwargs)
        if types and any(kind.__torch_dispatch__ is not _PLAIN_DISPATCH for kind in types):
            return NotImplemented
        with unseen():
            return self._run(func, shapes.traits(func), args, kwargs)

    def _run(self, func: Any, traits: Traits, args: Any, kwargs: Any) -> Any:
        if traits.composite or (traits.namespace in _OPEN and traits.name != "wait_tensor"):
            with self.on():
                if func in kernels.COMPOSITES:
                    return overrides.compose(func, kernels.COMPOSITES[func], *args, **kwargs)
                if traits.composite:
                    return overrides.decompose(func, *args, **kwargs)
                return func.redispatch(_CPU, *args, **kwargs)
        if traits.namespace == "c10d":
            return self._collective(func, args)
        if not traits.reads:
            return self._view(func, traits, args, kwargs)
        tensors = tensors_in((*args, *kwargs.values()))
        device = kwargs.get("device")
        if device.type == "meta" if device is not None else any(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)
        place, blanks = self._survey(tensors, traits)
        if traits.scalar:
            self._tracer.read(tensors)
            return self._scalar(func, traits, args, kwargs, blanks)
        sparse = any(tensor.layout != torch.strided for tensor in tensors)
        if blanks and sparse:
            self._refuse(f"{func} takes a sparse tensor, whose size depends on values", _SPARSE)
        written = shapes.written_by(traits, args, kwargs) if traits.written else []
        origin = _NOWHERE if place == HOST else origins.here()
        if traits.in_place:
            dense = not (sparse or (written and written[0].is_nested))
            if dense and (download := self._tracer.operator(traits, tensors, written, None, place, origin)):
                tracing.fills(download, written)
            return self._in_place(func, traits, args, kwargs, written, blanks, place)
        if traits.name == "_pack_padded_sequence" and blanks and hollow.blank_of(args[1]) is None:
            flat, sizes = func(torch.zeros(args[0].shape[:2], device="cpu"), *args[1:])
            packed = shapes.outline(
                torch.empty(len(flat), *args[0].shape[2:], dtype=args[0].dtype, device="meta")
            )
            return self._enter(hollow.forget(packed.make()), traits, tensors, place), sizes
        sifts = traits.name != "index" or any(mask.dtype == torch.bool for mask, _ in blanks)
        if traits.dynamic and blanks and sifts and origins.is_under(_ALL_PASS):
            args, kwargs = tree_map_only(torch.Tensor, _all_pass, (args, kwargs))
            blanks = [pair for pair in blanks if traits.name == "index" and pair[0] is args[0]]
        if traits.dynamic or sparse or any(tensor.is_nested for tensor in tensors):
            if not blanks and traits.name != "index":
                return self._enter(func(*args, **kwargs), traits, tensors, place)
            func, args = self._without_masks(func, traits, args, kwargs)
        try:
            plan = shapes.plan(func, args, kwargs)
        except NotImplementedError as error:
            if blanks:
                self._refuse(f"{func} cannot run without values: {str(error).partition('.')[0]}", _SPARSE)
            return self._enter(func(*args, **kwargs), traits, tensors, place)
        download = self._tracer.operator(traits, tensors, written, plan, place, origin)
        result = self._planned(func, traits, args, kwargs, plan, written, blanks, place)
        self._enter(result, traits, tensors, place, origin)
        if download:
            tracing.fills(download, [result])
        if place != HOST and (scratch := kernels.SCRATCH.get(func)):
            workspace = hollow.make((size := scratch(*args),), (1,), torch.uint8, size)
            self._ledger.charge(storage_of(workspace), place, f"workspace of {traits.name}", origin=origin)
        return result

    def _planned(
        self,
        func: Any,
        traits: Traits,
        args: Any,
        kwargs: Any,
        plan: Plan,
        written: Tensors,
        blanks: Any,
        place: int,
    ) -> Any:
        if not blanks and self._affords(plan.outlines, place, traits):
            with contextlib.suppress(NotImplementedError):  # a kernel that only CUDA has
                return func(*args, **kwargs)
        dtype = plan.outlines[0].dtype if plan.outlines else torch.float32
        blank = self._values.derive(func, traits.name, args, kwargs, blanks, dtype)
        result = self._build(plan.result, written, blank)
        for tensor in written:
            hollow.forget(tensor)
        return result

    def _view(self, func: Any, traits: Traits, args: Any, kwargs: Any) -> Any:
        if traits.name == "resize_" and not args[0].is_meta:
            wanted = shapes.outline(torch.empty(args[1], dtype=args[0].dtype, device="meta"))
            if wanted.nbytes > args[0].untyped_storage().nbytes():
                place, blanks = self._survey([args[0]], traits)
                if blanks or not self._affords([wanted], place, traits):
                    return self._enter(self._build(wanted, [args[0]], hollow.UNKNOWN), traits, [], place)
        result = func(*args, **kwargs)
        if traits.name == "lift_fresh" and not result.is_meta:  # from `torch.tensor`
            self._enter(result, traits, [], self._survey([], traits)[0])
        elif traits.name == "detach" and _node() == "torch::autograd::AccumulateGrad":
            assign(result, origins.GRADIENTS)
        return result

    def _survey(self, tensors: Tensors, traits: Traits) -> tuple[int, list[tuple[torch.Tensor, Blank]]]:
        """Where a call's result goes, and its operands without values."""
        gpu, blanks = None, []
        for tensor in tensors:
            facts = getattr(storage := storage_of(tensor), "__dict__", {})
            lease, label = facts.get("_onemesh_lease"), facts.get("_onemesh_label")
            if lease is not None:
                gpu = lease.allocation.gpu
            elif label is not None and label.place != HOST and not tensor.is_meta:  # as from `torch.load`
                self._ledger.charge(storage, gpu := label.place, "load", tensor)
            blank = facts.get("_onemesh_blank")
            if blank is None and isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point():
                blank = facts["_onemesh_blank"] = hollow.UNKNOWN
            if blank is not None and not traits.like and tensor.numel():
                blanks.append((tensor, blank))
        place = machine.thread.making
        if place is None:
            place = gpu if gpu is not None else HOST if tensors else machine.thread.guess
        return place, blanks

    def _affords(self, outlines: list[Outline], place: int, traits: Traits) -> bool:
        for outline in outlines:
            whole = hollow.is_whole(outline.dtype)
            if outline.nbytes > _SMALL[whole]:
                steers = whole or (place == HOST and "empty" not in traits.name)
                if not steers or outline.nbytes > min(_LARGEST[whole], self._budgets[whole]):
                    return False
                self._budgets[whole] -= outline.nbytes
        return True

    def _scalar(self, func: Any, traits: Traits, args: Any, kwargs: Any, blanks: Any) -> Any:
        if not blanks:
            return func(*args, **kwargs)
        if traits.name == "_local_scalar_dense":
            return self._values.read(*blanks[0])
        same = args[0].shape == args[1].shape  # `equal` and `allclose`
        return same and self._values.read(torch.empty((), dtype=torch.bool, device="cpu"), Blank(True))

    def _in_place(
        self, func: Any, traits: Traits, args: Any, kwargs: Any, written: Tensors, blanks: Any, place: int
    ) -> Any:
        if traits.name == "add_" and _node() == "torch::autograd::AccumulateGrad":
            assign(args[1], origins.GRADIENTS)
        if not blanks and all(t.numel() * t.itemsize <= _LARGEST[hollow.is_whole(t.dtype)] for t in written):
            return func(*args, **kwargs)
        if traits.name == "_amp_foreach_non_finite_check_and_unscale_":  # it finds none
            written = args[0]
        others = [pair for pair in blanks if traits.name != "copy_" or pair[0] is not args[0]]
        blank = (
            self._values.derive(func, traits.name, args, kwargs, others, written[0].dtype)
            if written
            else None
        )
        for tensor in written:
            hollow.forget(tensor, blank or hollow.UNKNOWN)
        return args[0] if func._schema.returns else None

    def _without_masks(self, func: Any, traits: Traits, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The same call with a shape that no value decides, or a refusal."""
        if traits.name == "masked_select":
            func, args = aten.index.Tensor, (args[0].expand(shape := _joint(*args)), [args[1].expand(shape)])
        if func is aten.index.Tensor:
            masks = [index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]]
            pairs = list(zip(args[1], masks, strict=True))
            if not any(mask and hollow.blank_of(index) for index, mask in pairs):
                spread = (index.nonzero().unbind(1) if mask else [index] for index, mask in pairs)
                return func, (args[0], [index for indices in spread for index in indices])
        elif func is aten._ctc_loss.Tensor and not any(map(hollow.blank_of, args[2:4])):
            return aten._ctc_loss.default, (*args[:2], args[2].tolist(), args[3].tolist(), *args[4:])
        elif kwargs.get("output_size") is not None or not traits.dynamic or func is aten._ctc_loss.default:
            return func, args
        name = "indexing with a mask" if func is aten.index.Tensor else traits.name.strip("_2")
        self._refuse(
            f"the size of the result of {name} depends on values, which a fit does not compute", _SIZES
        )

    def _build(self, planned: Any, written: Tensors, blank: Blank) -> Any:
        """A planned result. The tensors in `written` are its first, as with `out=`."""
        given = iter(written)

        def build(value: Outline) -> Any:
            out = next(given, None)
            if out is not None and out.shape == value.shape:
                return out
            tensor = hollow.forget(value.make(), blank)
            return tensor if out is None else out.set_(tensor.untyped_storage(), 0, value.shape, value.stride)

        return _each_outline(build, planned)

    def _enter(
        self, result: Any, traits: Traits, operands: Tensors, place: int, origin: origins.Origin | None = None
    ) -> Any:
        """Charge a result's new storages to their GPU."""
        if place == HOST:
            return result
        first = allocation_of(operands[0]) if operands else None
        node, part = _node(), None
        if traits.name in ("_to_copy", "clone") and isinstance(operands[0], torch.nn.Parameter):
            part = origins.WEIGHTS
        elif node == "torch::autograd::AccumulateGrad" and traits.name in ("clone", "new_empty_strided"):
            part = origins.GRADIENTS
        trained = any(tensor.requires_grad for tensor in operands)
        for tensor in tensors_in([result]):
            storage = storage_of(tensor)
            if storage is not None and not hasattr(storage, "_onemesh_lease"):
                self._ledger.charge(
                    storage,
                    place,
                    node.rpartition(":")[2] if node else traits.name,
                    tensor,
                    part,
                    otherwise=origins.ACTIVATIONS if trained else origins.OTHER,
                    heir_of=first if node and traits.name in _IN_PLACE_IN_BACKWARD else None,
                    origin=origin,
                )
        if traits.name in ("cat", "stack"):
            more = sum(each.more.nbytes for each in map(allocation_of, operands) if each and each.more)
            if more and (joined := allocation_of(result)):
                self._ledger.extend(joined, more)
        return result

    def _resize(self, original: Any, storage: Any, size: int) -> Any:
        """FSDP frees weights so, and takes memory for them again. No operator is involved."""
        if storage.resizable():
            original(storage, size)
        elif size <= torch._C.StorageBase.nbytes(storage):  # type: ignore[attr-defined]
            storage._onemesh_size = size
        else:
            self._refuse("a storage without values cannot grow", "make a new tensor in place of `resize_`")
        if lease := getattr(storage, "_onemesh_lease", None):
            before = lease.allocation
            del lease
            self._ledger.charge(storage, before.gpu, "resize_", part=before.part)
            storage._onemesh_lease.allocation.kind = before.kind
        return storage

    def install(self, patches: Patches) -> None:
        """Switch the mode on in this thread, and in each that starts from now on."""

        def in_thread(original: Any, thread: threading.Thread) -> None:
            with self.on():
                original(thread)

        def nbytes(original: Any, storage: Any) -> Any:
            return getattr(storage, "_onemesh_size", original(storage))

        self._tracer.install(patches)
        patches.wrap(torch.UntypedStorage, "resize_", self._resize)
        patches.wrap(torch.UntypedStorage, "nbytes", nbytes)
        patches.wrap(torch.UntypedStorage, "size", nbytes)
        patches.wrap(threading.Thread, "_bootstrap_inner", in_thread)
        patches.enter_context(self.on())


_SIZES = (
    "for the fit, write the line with a size that is fixed, at its worst case: multiply by the mask, or use "
    "`torch.where`, `topk` or `output_size=`"
)
_SPARSE = "this is a limit of the fit, not a fault of the script; use another operator there to see the rest"


def _all_pass(tensor: torch.Tensor) -> torch.Tensor:
    if hollow.blank_of(tensor) is None or (tensor.is_floating_point() and tensor.dim() > 1):
        return tensor
    return torch.full_like(tensor, tensor.dtype == torch.bool)


def _joint(first: torch.Tensor, second: torch.Tensor) -> Any:
    return torch.broadcast_shapes(first.shape, second.shape)


def _node() -> str | None:
    """The name of the autograd node that is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else str(node.name())


def _each_outline(build: Callable[[Outline], Any], value: Any) -> Any:
    """Not a closure, which by calling itself would keep tensors alive until the next garbage collection."""
    if isinstance(value, (tuple, list)):
        return type(value)(_each_outline(build, member) for member in value)
    return build(value) if isinstance(value, Outline) else value
