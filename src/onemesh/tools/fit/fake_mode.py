"""The dispatch mode through which every operator passes. It computes what is small, and fakes the rest."""

import contextlib
import itertools
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from onemesh._torch import autograd, dispatch_modes, operators
from onemesh._torch.patches import Patches
from onemesh._util import pytree
from onemesh.tools.fit import call_sites, fake_tensors, fused_kernels, meta_kernels, tracing
from onemesh.tools.fit.call_sites import ACTIVATIONS, GRADIENTS, WEIGHTS
from onemesh.tools.fit.fake_group import FakeCollectives
from onemesh.tools.fit.fake_tensors import UNKNOWN, Fake, StandIns, TensorMeta, fake_of, is_whole, set_fake
from onemesh.tools.fit.gpus import MIB
from onemesh.tools.fit.meta_kernels import Plan, Traits
from onemesh.tools.fit.recording import Recording, allocation_of, assign
from onemesh.tools.fit.tracing import Call
from onemesh.tools.virtual_gpu import cuda_kernels
from onemesh.tools.virtual_gpu.labels import HOST, no_torch_function, storage_of, tensors_in
from onemesh.tools.virtual_gpu.virtual_machine import machine

aten = torch.ops.aten

# A result is computed if its operands have values, and it is small. Larger ones draw on a budget, if they
# may steer the script: whole numbers, and data on the host. The pairs are for floats and whole numbers.
_SMALL, _BUDGET = (MIB // 4, 4 * MIB), (384 * MIB, 768 * MIB)
# The kernels of these namespaces allocate and call other operators, so the mode stays on inside them.
_FOLLOWED = frozenset({"_c10d_functional", "_dtensor", "fsdp"})
# Autograd does these in place, but not under a dispatch mode.
_IN_PLACE_IN_BACKWARD = {"add", "index_add", "index_put", "scatter", "scatter_add", "masked_scatter"}
# Metrics drop ignored labels, and SyncBatchNorm ranks without rows. No tensor that trains takes that size.
_ALL_ROWS_PASS = ("/torchmetrics/", "/torch/nn/modules/_functions.py")
_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_TORCHS_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_FIX_SIZE = (
    "for the fit, write the line with a size that is fixed, at its worst case: multiply by the mask, or use "
    "`torch.where`, `topk` or `output_size=`"
)
_LIMIT = "this is a limit of the fit, not a fault of the script; use another operator there to see the rest"


class FakeMode(dispatch_modes.Mode):
    """Enters each operator's work and new storages in the recording. `refuse(message, hint)` ends the fit."""

    def __init__(
        self, recording: Recording, stand_ins: StandIns, per_machine: int, refuse: Callable[..., NoReturn]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recording, self._stand_ins, self._refuse = recording, stand_ins, refuse
        self._tracer, self._collective = tracing.Tracer(recording), FakeCollectives(recording, per_machine)
        self._budgets = list(_BUDGET)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard against it is slow

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """DTensor works out shapes under torch's `FakeTensorMode`, at full size. That is not counted."""
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(_TORCHS_FAKE_MODE) is not None:
            return func(*args, **kwargs)
        if types and any(kind.__torch_dispatch__ is not _PLAIN_DISPATCH for kind in types):
            return NotImplemented  # the subclass comes back with the operators on its plain tensors
        with no_torch_function():
            return self._dispatch(func, meta_kernels.traits_of(func), args, kwargs)

    def _dispatch(self, func: Any, traits: Traits, args: Any, kwargs: Any) -> Any:
        if traits.composite or (traits.namespace in _FOLLOWED and traits.name != "wait_tensor"):
            with dispatch_modes.pushed(self):
                if func in fused_kernels.COMPOSITES:
                    return cuda_kernels.compose(func, fused_kernels.COMPOSITES[func], *args, **kwargs)
                if traits.composite:
                    return operators.decompose(func, *args, **kwargs)
                return func.redispatch(_CPU, *args, **kwargs)
        if traits.namespace == "c10d":
            return self._collective(func, args)
        if not traits.reads:
            return self._view(func, traits, args, kwargs)
        tensors, device = tensors_in((*args, *kwargs.values())), kwargs.get("device")
        if device.type == "meta" if device is not None else any(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)
        call = self._describe(func, traits, args, kwargs, tensors)
        if traits.scalar:
            return self._scalar(call)
        sparse = any(tensor.layout != torch.strided for tensor in tensors)
        if call.fakes and sparse:
            self._refuse(f"{func} takes a sparse tensor, whose size depends on values", _LIMIT)
        if traits.in_place:
            if not (sparse or (call.written and call.written[0].is_nested)):
                tracing.set_producer(call.written, self._tracer.operator(call, None))
            return self._in_place(call)
        if traits.name == "_pack_padded_sequence" and call.fakes and fake_of(args[1]) is None:
            flat, sizes = func(torch.zeros(args[0].shape[:2], device="cpu"), *args[1:])
            packed = TensorMeta.contiguous((len(flat), *args[0].shape[2:]), args[0].dtype)
            return self._allocate(call, packed.make()), sizes
        if traits.dynamic and call.fakes:
            _pass_all_rows_in_metrics(call)
        if traits.dynamic or sparse or any(tensor.is_nested for tensor in tensors):
            if not call.fakes and traits.name != "index":
                return self._allocate(call, call.run())
            self._fix_size(call)
        return self._planned(call)

    def _describe(
        self, func: Any, traits: Traits, args: Any, kwargs: Any, tensors: list[torch.Tensor]
    ) -> Call:
        """Find a call's fake operands, and where its result goes. A parameter is fake from its first use."""
        gpu, fakes = None, []
        for tensor in tensors:
            marks = getattr(storage := storage_of(tensor), "__dict__", {})
            pointer, label = marks.get("_onemesh_pointer"), marks.get("_onemesh_label")
            if pointer is not None:
                gpu = pointer.allocation.gpu
            elif label is not None and label.place != HOST and not tensor.is_meta:  # as from `torch.load`
                self._recording.allocate(storage, gpu := label.place, "load", tensor)
            fake = marks.get("_onemesh_fake")
            if fake is None and isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point():
                fake = marks["_onemesh_fake"] = UNKNOWN
            if fake is not None and not traits.like and tensor.numel():
                fakes.append((tensor, fake))
        place = machine.thread.result_place
        if place is None:
            place = gpu if gpu is not None else HOST if tensors else machine.thread.guess
        written = tensors_in(
            [args[at] if at < len(args) else kwargs.get(name) for at, name in traits.written]
        )
        site = None if place == HOST or traits.scalar else call_sites.here()
        return Call(func, traits, args, kwargs, tensors, written, fakes, place, site)

    def _planned(self, call: Call) -> Any:
        """A call that makes tensors, whose sizes its meta kernel knows."""
        try:
            plan = meta_kernels.plan_of(call.func, call.args, call.kwargs)
        except NotImplementedError as error:
            if call.fakes:
                self._refuse(f"{call.func} cannot run without values: {str(error).partition('.')[0]}", _LIMIT)
            return self._allocate(call, call.run())
        download = self._tracer.operator(call, plan)
        result = self._allocate(call, self._result(call, plan))
        tracing.set_producer([result], download)
        if call.place != HOST and (workspace := fused_kernels.WORKSPACES.get(call.func)):
            held = storage_of(TensorMeta.contiguous(workspace(*call.args), torch.uint8).make())
            self._recording.allocate(held, call.place, f"workspace of {call.traits.name}", site=call.site)
        return result

    def _result(self, call: Call, plan: Plan) -> Any:
        if not call.fakes and self._affords(call, plan.tensors):
            with contextlib.suppress(NotImplementedError):  # a kernel that only CUDA has
                return call.run()
        fake = self._derive(call, plan.tensors[0].dtype if plan.tensors else torch.float32)
        outs = itertools.chain(call.written, itertools.repeat(None))
        made = (_fake_result(meta, out, fake) for meta, out in zip(plan.tensors, outs, strict=False))
        result = pytree.map_tensors(lambda _: next(made), plan.result)
        for tensor in call.written:
            set_fake(tensor)
        return result

    def _derive(self, call: Call, dtype: torch.dtype) -> Fake:
        return self._stand_ins.derive(call.func, call.traits.name, call.args, call.kwargs, call.fakes, dtype)

    def _affords(self, call: Call, results: list[TensorMeta]) -> bool:
        for result in results:
            whole = is_whole(result.dtype)
            if result.nbytes > _SMALL[whole]:
                steers = whole or (call.place == HOST and "empty" not in call.traits.name)
                if not steers or result.nbytes > min(fake_tensors.LARGEST[whole], self._budgets[whole]):
                    return False
                self._budgets[whole] -= result.nbytes
        return True

    def _view(self, func: Any, traits: Traits, args: Any, kwargs: Any) -> Any:
        """An operator that reads no values. Of these, only `resize_` and `torch.tensor` take memory."""
        if traits.name == "resize_" and not args[0].is_meta:
            wanted = TensorMeta.contiguous(args[1], args[0].dtype)
            if wanted.nbytes > args[0].untyped_storage().nbytes():
                call = self._describe(func, traits, args, kwargs, [args[0]])
                if call.fakes or not self._affords(call, [wanted]):
                    return self._allocate(call, _fake_result(wanted, args[0], UNKNOWN))
        result = func(*args, **kwargs)
        if traits.name == "lift_fresh" and not result.is_meta:
            self._allocate(self._describe(func, traits, args, kwargs, []), result)
        elif traits.name == "detach" and _node_name() == "AccumulateGrad":
            assign(result, GRADIENTS)
        return result

    def _scalar(self, call: Call) -> Any:
        """`item`, `equal` or `allclose`."""
        self._tracer.host_waits_for(call.tensors)
        if not call.fakes:
            return call.run()
        if call.traits.name == "_local_scalar_dense":
            return self._stand_ins.read(call.args[0].dtype, call.fakes[0][1])
        return call.args[0].shape == call.args[1].shape and self._stand_ins.read(torch.bool, Fake(True))

    def _in_place(self, call: Call) -> Any:
        name, args, written = call.traits.name, call.args, call.written
        if name == "add_" and _node_name() == "AccumulateGrad":
            assign(args[1], GRADIENTS)
        too_large = (x.numel() * x.itemsize > fake_tensors.LARGEST[is_whole(x.dtype)] for x in written)
        if not (call.fakes or any(too_large)):
            return call.run()
        if name == "_amp_foreach_non_finite_check_and_unscale_":  # it finds none, so `found_inf` stays 0
            written = args[0]
        elif name == "copy_":
            call.fakes = [pair for pair in call.fakes if pair[0] is not args[0]]
        fake = self._derive(call, written[0].dtype) if written else UNKNOWN
        for tensor in written:
            set_fake(tensor, fake)
        return args[0] if call.traits.returns else None

    def _fix_size(self, call: Call) -> None:
        """Make it a call whose result's shape depends on no value, or refuse. `F.ctc_loss` ends in one."""
        args, has_size = call.args, call.kwargs.get("output_size") is not None
        if call.traits.name == "masked_select":
            shape = torch.broadcast_shapes(args[0].shape, args[1].shape)
            call.func, args = aten.index.Tensor, (args[0].expand(shape), [args[1].expand(shape)])
        if call.func is aten.index.Tensor:
            if not any(_is_mask(index) and fake_of(index) for index in args[1]):
                each = (index.nonzero().unbind(1) if _is_mask(index) else [index] for index in args[1])
                call.args = (args[0], list(itertools.chain.from_iterable(each)))
                return
        elif call.func is aten._ctc_loss.Tensor and not any(map(fake_of, args[2:4])):
            call.func = aten._ctc_loss.default
            call.args = (*args[:2], args[2].tolist(), args[3].tolist(), *args[4:])
            return
        elif has_size or call.func is aten._ctc_loss.default or not call.traits.dynamic:
            return
        name = "indexing with a mask" if call.func is aten.index.Tensor else call.traits.name.strip("_2")
        message = f"the size of the result of {name} depends on values, which a fit does not compute"
        self._refuse(message, _FIX_SIZE)

    def _allocate(self, call: Call, result: Any) -> Any:
        """Give a result's new storages their memory on its GPU."""
        if call.site is None:
            return result
        name, operands, node = call.traits.name, call.tensors, _node_name()
        part = call.site.part or (ACTIVATIONS if any(tensor.requires_grad for tensor in operands) else None)
        if name in ("_to_copy", "clone") and isinstance(operands[0], torch.nn.Parameter):
            part = WEIGHTS
        elif node == "AccumulateGrad" and name in ("clone", "new_empty_strided"):
            part = GRADIENTS
        reuses = allocation_of(operands[0]) if node and name in _IN_PLACE_IN_BACKWARD else None
        for tensor in tensors_in([result]):
            storage = storage_of(tensor)
            if storage is not None and not hasattr(storage, "_onemesh_pointer"):
                self._recording.allocate(storage, call.place, node or name, tensor, part, call.site, reuses)
        if name in ("cat", "stack"):
            more = sum(each.more.nbytes for each in map(allocation_of, operands) if each and each.more)
            if more and (joined := allocation_of(result)):
                self._recording.extend(joined, more)
        return result

    def install(self, patches: Patches) -> None:
        """Switch the mode on in this thread, and in each that starts from now on."""

        def in_thread(original: Any, thread: threading.Thread) -> None:
            """A new thread starts with no dispatch mode."""
            with dispatch_modes.pushed(self):
                original(thread)

        def resize(original: Any, storage: Any, size: int) -> Any:
            """FSDP frees weights and takes their memory again by resizing storages, without an operator."""
            if storage.resizable():
                original(storage, size)
            elif size <= torch._C.StorageBase.nbytes(storage):  # type: ignore[attr-defined]
                storage._onemesh_size = size
            else:
                self._refuse(
                    "a storage without values cannot grow", "make a new tensor in place of `resize_`"
                )
            self._recording.reallocate(storage)
            return storage

        def nbytes(original: Any, storage: Any) -> Any:
            """A fake storage keeps its addresses when it is resized, and only reports the new size."""
            return getattr(storage, "_onemesh_size", original(storage))

        self._tracer.install(patches)
        patches.wrap(torch.UntypedStorage, "resize_", resize)
        patches.wrap(torch.UntypedStorage, "nbytes", nbytes)
        patches.wrap(torch.UntypedStorage, "size", nbytes)
        patches.wrap(threading.Thread, "_bootstrap_inner", in_thread)
        patches.enter_context(dispatch_modes.pushed(self))


def _fake_result(meta: TensorMeta, out: torch.Tensor | None, fake: Fake) -> torch.Tensor:
    """A new fake tensor; or `out`, which gets a new storage if it has another shape."""
    if out is not None and out.shape == meta.shape:
        return out
    tensor = meta.make(fake)
    return tensor if out is None else out.set_(tensor.untyped_storage(), 0, meta.shape, meta.stride)


def _pass_all_rows_in_metrics(call: Call) -> None:
    """Under `_ALL_ROWS_PASS`, fake masks become all True, and fake labels and counts all 0."""

    def with_values(tensor: torch.Tensor) -> torch.Tensor:
        if fake_of(tensor) is None or (tensor.is_floating_point() and tensor.dim() > 1):
            return tensor
        return torch.full_like(tensor, tensor.dtype == torch.bool)

    indexes = call.traits.name == "index"
    selects = not indexes or any(mask.dtype == torch.bool for mask, _ in call.fakes)
    if selects and call_sites.is_under(_ALL_ROWS_PASS):
        call.args, call.kwargs = pytree.map_tensors(with_values, (call.args, call.kwargs))
        call.fakes = [pair for pair in call.fakes if indexes and pair[0] is call.args[0]]


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _node_name() -> str | None:
    node = autograd.running_node()
    return None if node is None else str(node.name()).rpartition(":")[2]
