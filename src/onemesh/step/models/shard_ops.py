"""Outside a forward, torch's functions give for a sharded tensor what they would for the whole.

Work element by element stays on the shards, as an optimizer's does. Sums and norms exchange one number, and
any other function gathers the tensor. Those two give plain tensors.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.hooks import RemovableHandle

from onemesh._torch import changeable, local_parts, wrappers
from onemesh._torch.local_parts import local
from onemesh._torch.patches import Original, Patches
from onemesh.errors import InvalidArgumentError
from onemesh.step.gradients.parameters import gradient_hooks
from onemesh.step.models import operators, shard_aliases
from onemesh.step.models.shard_values import ShardValues
from onemesh.tensor import redistribute
from onemesh.tensor.sharded import Sharded, map_tensors, tensors_in

_DESCRIBE = operators.names("""
    size dim numel stride storage_offset element_size data get_device requires_grad_ retain_grad detach_
    share_memory_ pin_memory record_stream result_type t transpose permute
""")
_READ = operators.names("""
    numpy tolist __array__ __getitem__ __setitem__ __iter__ __matmul__ __rmatmul__ __bool__ __float__ __int__
    __contains__
""")
_DRAWN_LIKE = ("rand_like", "randn_like", "randint_like")


@functools.cache
def _needs_values(name: str) -> bool:
    if name in _READ or operators.is_pointwise(name):
        return True
    if name in _DESCRIBE or name in operators.CONVERSIONS or name.startswith(("_", "is_")):
        return False
    return any(hasattr(place, name) for place in (torch, torch.ops.aten, torch.nn.functional, torch.nn.init))


class ShardOps:
    """Takes over torch's functions for the DTensors that `values` owns.

    Args:
        before_write: Called before a shard is changed in place.
    """

    def __init__(self, values: ShardValues, before_write: Callable[[], None]) -> None:
        self._values, self._before_write = values, before_write

    def install(self, undo: Patches) -> None:
        values = self._values

        def torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if Sharded in types:  # it comes back through `_before_shards`, or with its shard
                return NotImplemented
            with wrappers.functions_off():
                name = getattr(func, "__name__", "__get__")
                if torch.compiler.is_compiling():
                    return func(*args, **(kwargs or {}))
                if name in ("__get__", "detach"):
                    result = func(*args, **(kwargs or {}))
                    if values.owns(result) and (name == "detach" or func.__self__ is torch.Tensor.data):
                        shard_aliases.note(next(tensors_in((args, kwargs))), result)
                    return result
                return self._call(name, func, args, kwargs or {})

        def full_tensor(original: Original, x: DTensor, **kwargs: Any) -> Any:
            return values.whole(x) if values.owns(x) else original(x, **kwargs)

        def before_shards(x: DTensor, name: str, args: Any, kwargs: Any, is_kernel: bool) -> Any:
            return self._before_shards(name, args, kwargs) if values.owns(x) else None

        undo.set(DTensor, __torch_function__=classmethod(torch_function), before_shards=before_shards)
        undo.wrap(DTensor, "full_tensor", full_tensor)
        undo.wrap(torch.utils, "swap_tensors", self._swap)
        for holder, name in (wrappers.total_norm_owner(), (torch.nn.utils, "get_total_norm")):
            undo.wrap(holder, name, values.total_norm)

    def _before_shards(self, name: str, args: Any, kwargs: Any) -> Any:
        """Gather for a call on a batch, or of a custom Function, which some ranks may run on nothing."""
        values = self._values
        if operators.writes(name) and values.owns(args[0]):
            return map_tensors(redistribute.whole, (args, kwargs))
        if name in operators.CONVERSIONS:
            return None
        return map_tensors(
            lambda x: values.whole(x).to(values.device) if values.owns(x) else x, (args, kwargs)
        )

    def _call(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if name.startswith(("_foreach_", "_fused_")):
            return self._on_lists(name, func, args, kwargs)
        if name == "__set__":
            return self._set(func, *args)
        if name in ("__deepcopy__", "__reduce_ex__") and self._values.owns(x := args[0]):
            if name == "__deepcopy__":  # torch's own would go by the storage
                return _as(local_parts.around(local(x).detach().clone(), x), x)
            return _as(self._values.whole(x.detach()), x).__reduce_ex__(args[1])
        if name == "register_hook" and args[0].is_leaf and self._values.owns(args[0]):
            hooks = gradient_hooks(args[0])
            handle = RemovableHandle(hooks)
            hooks[handle.id] = args[1] if args[1:] else kwargs["hook"]
            return handle
        given = list(tensors_in((args, kwargs))) if _needs_values(name) else []
        shards = list(filter(self._values.owns, given))
        if not shards:
            return func(*args, **kwargs)
        target = kwargs.get("out")
        if target is None and (operators.writes(name) or kwargs.get("inplace")):
            target = given[0]
        lead = target if self._values.owns(target) else shards[0]
        result = NotImplemented
        if operators.is_pointwise(name):
            result = self._pointwise(func, args, kwargs, given, lead, target)
        elif name.startswith("new_") or name in _DRAWN_LIKE:
            with self._values.alike():
                made = func(
                    local(lead).new_empty(lead.shape if name in _DRAWN_LIKE else 0), *args[1:], **kwargs
                )
            return self._values.like(made, lead) if made.shape == lead.shape else made
        elif len(given) == 1 and (reduction := _reduction(name, lead, args[1:], kwargs)):
            return self._values.reduced(reduction, lead)
        if result is NotImplemented:
            result = self._on_wholes(func, args, kwargs, given, lead, target is lead)
        return result

    def _pointwise(self, func: Any, args: Any, kwargs: Any, given: list[Any], lead: Any, target: Any) -> Any:
        values = self._values
        others = [x for x in given if not values.is_beside(x, lead)]
        recording = torch.is_grad_enabled() and any(x.requires_grad for x in given)
        # A plain tensor with dims may be a rank's own rows, unless it is on its way into the shard.
        if any(x.dim() or x.requires_grad or x is target for x in others) and (
            recording or target is not lead
        ):
            return NotImplemented

        def mine(x: Any) -> Any:
            if not isinstance(x, torch.Tensor) or not x.dim():
                return x
            return values.mine(x) if recording else local(values.like(x, lead))

        if target is not None:
            if recording:
                return func(*args, **kwargs)
            self._before_write()
        result = func(*map(mine, args), **{name: mine(value) for name, value in kwargs.items()})
        if target is not None:
            torch.autograd.graph.increment_version(lead)
            return lead
        if not isinstance(result, torch.Tensor):
            return NotImplemented
        return values.around(result, lead) if recording else local_parts.around(result, lead)

    def _on_wholes(self, func: Any, args: Any, kwargs: Any, given: list[Any], lead: Any, writes: bool) -> Any:
        values = self._values
        plain = [x for x in given if not values.owns(x)]
        device = next((x.device for x in plain if x.dim()), lead.device)  # shards may rest on the host
        wholes = {
            id(x): values.whole(x).to(device) for x in {id(x): x for x in given}.values() if values.owns(x)
        }
        args, kwargs = wrappers.map_only(DTensor, lambda x: wholes.get(id(x), x), (args, kwargs))
        with contextlib.nullcontext() if plain else values.alike():
            result = func(*args, **kwargs)
        whole = wholes[id(lead)]
        if writes and whole.shape != lead.shape and not isinstance(lead, torch.nn.Parameter):  # as by `t_`
            everywhere = [Replicate()] * len(lead.placements)
            changeable.become(
                lead,
                local_parts.laid_out(whole.contiguous(), lead.device_mesh, everywhere, whole.shape),
                False,
            )
            return lead
        if writes:
            _require_same_form(lead, whole)
            self._assign(lead, whole)
            return lead if result is whole else result
        if isinstance(result, np.ndarray) and lead.device.type == lead.device_mesh.device_type:
            result.flags.writeable = False  # on one device, a change to it would change the tensor
        return _lend(result, whole, functools.partial(self._assign, lead, whole))

    def _on_lists(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """Optimizers' functions of lists, which may hold both shards and plain tensors."""
        values, writes = self._values, name.endswith("_")
        places = [at for at, value in enumerate(args) if isinstance(value, list | tuple) and value]
        rows = list(zip(*(args[at] for at in places), strict=False))
        leads = [next(filter(values.owns, row), None) for row in rows]
        if all(lead is None for lead in leads):
            return func(*args, **kwargs)
        single = name.removeprefix("_foreach_")
        if single in ("norm", "max") or (
            writes
            and any(lead is not None and lead is not row[0] for lead, row in zip(leads, rows, strict=True))
        ):
            method = torch.linalg.vector_norm if single == "norm" else getattr(torch.Tensor, single)
            calls = (
                [value[at] if place in places else value for place, value in enumerate(args)]
                for at in range(len(rows))
            )
            return [self._call(method.__name__, method, call, kwargs) for call in calls]
        if writes:
            self._before_write()
        mine = list(args)
        for at in places:
            mine[at] = [
                local(values.like(x, lead))
                if lead is not None and isinstance(x, torch.Tensor) and x.dim()
                else x
                for x, lead in zip(args[at], leads, strict=True)
            ]
        results = func(*mine, **kwargs)
        if writes:
            torch.autograd.graph.increment_version([lead for lead in leads if lead is not None])
            return args[0]
        return [
            x if lead is None else local_parts.around(x, lead) for x, lead in zip(results, leads, strict=True)
        ]

    @torch.no_grad()
    def _assign(self, shard: torch.Tensor, new: torch.Tensor) -> None:
        self._before_write()
        with wrappers.functions_off():
            local(shard).copy_(local(self._values.like(new, shard)))
            local_parts.after_write(shard)

    def _set(self, func: Any, x: torch.Tensor, value: Any) -> None:
        attribute = next(
            (name for name in ("data", "grad") if func.__self__ is getattr(torch.Tensor, name)), None
        )
        if not (attribute and isinstance(value, torch.Tensor) and self._values.owns(x)):
            func(x, value)
        elif attribute == "grad":
            func(x, self._values.like(value, x) if value.shape == x.shape else value)
        elif not any(value is one for one in (x, *shard_aliases.others(x))):
            _require_same_form(x, value)
            shard_aliases.part(x)
            self._assign(x, value)
            if self._values.is_beside(value, x) and value.device == x.device:
                shard_aliases.join(x, value)

    def _swap(self, swap: Original, old: torch.Tensor, new: torch.Tensor) -> None:
        """`Module.to` swaps each DTensor with its converted copy. Shards stay where `run.model` put them."""
        if not self._values.owns(old):
            swap(old, new)
            return
        _require_same_form(old, new)
        if new.device == old.device and local(new).data_ptr() != local(old).data_ptr():
            self._assign(old, new)


def _as(values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """A leaf with these values, which is a parameter if `x` is."""
    is_parameter = isinstance(x, torch.nn.Parameter)
    return (
        torch.nn.Parameter(values, x.requires_grad)
        if is_parameter
        else values.requires_grad_(x.requires_grad)
    )


def _reduction(name: str, x: torch.Tensor, args: Any, kwargs: Any) -> Any:
    """The function, if the call takes the sum or a norm of all of `x`. Half precision would round twice."""
    rest, function = dict(kwargs), torch.sum
    if name in ("norm", "linalg_vector_norm"):
        order, args = args[0] if args else rest.pop("p", rest.pop("ord", 2)), args[1:]
        order = 2 if order == "fro" else order
        if not isinstance(order, int | float) or order <= 0:
            return None
        function = functools.partial(torch.linalg.vector_norm, ord=order)
    elif name != "sum":
        return None
    plain = all(value is None or value is False for value in (*args, *rest.values()))
    return function if plain and x.dtype in (torch.float32, torch.float64) else None


class _Lent(torch.Tensor):
    """A view of a gathered tensor. A change to it, as in `p.data[0].zero_()`, reaches the shards."""

    origin: tuple[torch.Tensor, Callable[[], None]]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = list(tensors_in((args, kwargs)))
        if any(type(x) not in (cls, torch.Tensor, torch.nn.Parameter) for x in given):
            return NotImplemented
        with wrappers.functions_off():
            result = func(*args, **(kwargs or {}))
            if not hasattr(given[0], "origin"):
                return result
            if operators.writes(getattr(func, "__name__", "")):
                given[0].origin[1]()
            return _lend(result, *given[0].origin)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(torch.Tensor).clone().__reduce_ex__(protocol)


def _lend(result: Any, whole: torch.Tensor, write_back: Callable[[], None]) -> Any:
    if type(result) is not torch.Tensor or result.requires_grad or result.layout != torch.strided:
        return result
    if result.untyped_storage() is not whole.untyped_storage():
        return result
    view = result.as_subclass(_Lent)
    view.origin = whole, write_back
    return view


def _require_same_form(old: torch.Tensor, new: torch.Tensor) -> None:
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        raise InvalidArgumentError(
            f"a sharded {list(old.shape)} in {old.dtype} cannot become a {list(new.shape)} in {new.dtype}",
            hint="resize and convert the model before `run.model`",
        )
