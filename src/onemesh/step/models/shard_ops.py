"""Outside a forward, torch's functions give for a sharded parameter what they would for the whole tensor.

This is DTensor's `__torch_function__` for the tensors on a Run's mesh. It has two rules and a fallback:

- A pointwise function, such as all of AdamW's, runs on the local tensors, and gives a DTensor.
- A sum or a norm of all elements exchanges one number, and gives a plain tensor.
- Any other function runs on the gathered tensor, and what it writes there goes back to the shards.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor, Replicate

from onemesh._torch import changeable, local_parts, wrappers
from onemesh._torch.local_parts import local
from onemesh._torch.patches import Original, Patches
from onemesh.errors import InvalidArgumentError
from onemesh.step.current.step import Step
from onemesh.step.models import shard_aliases, weight_functions
from onemesh.step.models.shard_values import ShardValues, from_local, to_local
from onemesh.tensor import redistribute, rules
from onemesh.tensor.sharded import Sharded, map_tensors, tensors_in

Tensor = torch.Tensor

_LEFT_TO_DTENSOR = weight_functions.CONVERSIONS | weight_functions.names("""
    size dim numel stride storage_offset element_size data get_device requires_grad_ retain_grad detach_
    share_memory_ pin_memory record_stream result_type t transpose permute
""")
_METHODS_THAT_READ = weight_functions.names("""
    numpy tolist __array__ __getitem__ __setitem__ __iter__ __matmul__ __rmatmul__ __bool__ __float__ __int__
    __contains__
""")
_DRAWN_LIKE = ("rand_like", "randn_like", "randint_like")


@functools.cache
def _is_pointwise(name: str) -> bool:
    return name in ("where", "logsigmoid") or (rules.is_pointwise(name) and name not in ("max", "min"))


@functools.cache
def _needs_values(name: str) -> bool:
    if name in _METHODS_THAT_READ or _is_pointwise(name):
        return True
    if name in _LEFT_TO_DTENSOR or name.startswith(("_", "is_")):
        return False
    return any(hasattr(place, name) for place in (torch, torch.ops.aten, torch.nn.functional, torch.nn.init))


class ShardOps:
    """Takes over torch's functions for the DTensors that `values` owns.

    Args:
        before_write: Called before a shard is changed in place.
    """

    def __init__(self, step: Step, values: ShardValues, before_write: Callable[[], None]) -> None:
        self._step, self._values, self._before_write = step, values, before_write

    def install(self, patches: Patches) -> None:
        values = self._values

        def torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            """FSDP2 makes plain DTensors, which refuse plain operands and functions without a rule."""
            if Sharded in types:  # it comes back through `before_shards`, or with its shard
                return NotImplemented
            with wrappers.functions_off():
                name = getattr(func, "__name__", "__get__")
                if torch.compiler.is_compiling():
                    return func(*args, **(kwargs or {}))
                if name in ("__get__", "detach"):
                    result = func(*args, **(kwargs or {}))
                    if values.owns(result) and (name == "detach" or func.__self__ is Tensor.data):
                        shard_aliases.note(next(tensors_in((args, kwargs))), result)
                    return result
                return self._call(name, func, args, kwargs or {})

        def before_shards(x: DTensor, name: str, args: Any, kwargs: Any, is_kernel: bool) -> Any:
            """All ranks gather a parameter that meets a batch, since one without rows may skip the call."""
            if not values.owns(x) or name in weight_functions.CONVERSIONS:
                return None
            if weight_functions.writes(name) and values.owns(args[0]):
                return map_tensors(redistribute.whole, (args, kwargs))
            device = self._step.device.device
            return map_tensors(lambda x: values.whole(x).to(device) if values.owns(x) else x, (args, kwargs))

        def full_tensor(original: Original, x: DTensor, **kwargs: Any) -> Any:
            """DTensor's own hangs when one rank calls it alone, and misorders a fused q, k and v."""
            return values.whole(x) if values.owns(x) else original(x, **kwargs)

        patches.set(DTensor, __torch_function__=classmethod(torch_function))
        patches.set(DTensor, before_shards=before_shards)
        patches.wrap(DTensor, "full_tensor", full_tensor)
        patches.wrap(torch.utils, "swap_tensors", self._swap)

    def _call(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        values = self._values
        if name.startswith(("_foreach_", "_fused_")):
            return self._foreach(name, func, args, kwargs)
        if name == "__set__":
            return self._set(func, *args)
        if name in ("__deepcopy__", "__reduce_ex__") and values.owns(x := args[0]):
            if name == "__deepcopy__":  # torch's own would go by the storage
                return _as_leaf(local_parts.around(local(x).detach().clone(), x), x)
            return _as_leaf(values.whole(x.detach()), x).__reduce_ex__(args[1])
        given = list(tensors_in((args, kwargs))) if _needs_values(name) else []
        if (first := next(filter(values.owns, given), None)) is None:
            return func(*args, **kwargs)
        target = kwargs.get("out")
        if target is None and (weight_functions.writes(name) or kwargs.get("inplace")):
            target = given[0]
        shard = target if values.owns(target) else first  # the result is laid out like this one
        if _is_pointwise(name):
            if (result := self._pointwise(func, args, kwargs, given, shard, target)) is not NotImplemented:
                return result
        elif name.startswith("new_") or name in _DRAWN_LIKE:
            with self._step.keys.shared():
                like = local(shard).new_empty(shard.shape if name in _DRAWN_LIKE else 0)
                made = func(like, *args[1:], **kwargs)
            return values.like(made, shard) if made.shape == shard.shape else made
        elif len(given) == 1 and (reduction := _reduction(name, shard, args[1:], kwargs)):
            return values.reduced(reduction, shard)
        return self._gathered(func, args, kwargs, given, shard, writes=target is shard)

    def _pointwise(self, func: Any, args: Any, kwargs: Any, given: list[Any], shard: Any, target: Any) -> Any:
        values = self._values
        recording = torch.is_grad_enabled() and any(x.requires_grad for x in given)
        others = (x for x in given if not values.is_like(x, shard))
        # A plain tensor with dims may be a rank's own rows, unless it is on its way into the shard.
        into_shard = target is shard and not recording
        if not into_shard and any(x.dim() or x.requires_grad or x is target for x in others):
            return NotImplemented

        def mine(x: Any) -> Any:
            if not isinstance(x, Tensor) or not x.dim():
                return x
            return to_local(x) if recording else local(values.like(x, shard))

        if target is not None:
            if recording:
                return func(*args, **kwargs)
            self._before_write()
        result = func(*map(mine, args), **{name: mine(value) for name, value in kwargs.items()})
        if target is not None:
            torch.autograd.graph.increment_version(shard)
            return shard
        if not isinstance(result, Tensor):
            return NotImplemented
        return from_local(result, shard) if recording else local_parts.around(result, shard)

    def _foreach(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """Optimizers' functions of lists, which may hold both shards and plain tensors."""
        values, writes = self._values, name.endswith("_")
        lists = [at for at, value in enumerate(args) if isinstance(value, list | tuple) and value]
        calls = list(zip(*(args[at] for at in lists), strict=False))
        shards: list[Any] = [next(filter(values.owns, call), None) for call in calls]
        if all(shard is None for shard in shards):
            return func(*args, **kwargs)
        single, pairs = name.removeprefix("_foreach_"), zip(shards, calls, strict=True)
        into_plain = writes and any(shard is not None and shard is not call[0] for shard, call in pairs)
        if single in ("norm", "max") or into_plain:
            method = torch.linalg.vector_norm if single == "norm" else getattr(Tensor, single)
            each = ([x[n] if at in lists else x for at, x in enumerate(args)] for n in range(len(calls)))
            return [self._call(method.__name__, method, one, kwargs) for one in each]
        if writes:
            self._before_write()
        mine = list(args)
        for at in lists:
            mine[at] = [
                local(values.like(x, shard)) if shard is not None and isinstance(x, Tensor) and x.dim() else x
                for x, shard in zip(args[at], shards, strict=True)
            ]
        results = func(*mine, **kwargs)
        if writes:
            torch.autograd.graph.increment_version([shard for shard in shards if shard is not None])
            return args[0]
        return [local_parts.around(x, shard) for x, shard in zip(results, shards, strict=True)]

    def _gathered(self, func: Any, args: Any, kwargs: Any, given: list[Any], shard: Any, writes: bool) -> Any:
        values = self._values
        plain = [x for x in given if not values.owns(x)]
        device = next((x.device for x in plain if x.dim()), shard.device)  # shards may rest on the host
        distinct = {id(x): x for x in given if values.owns(x)}
        wholes = {key: values.whole(x).to(device) for key, x in distinct.items()}
        args, kwargs = wrappers.map_only(DTensor, lambda x: wholes.get(id(x), x), (args, kwargs))
        with contextlib.nullcontext() if plain else self._step.keys.shared():  # all ranks draw alike
            result = func(*args, **kwargs)
        whole = wholes[id(shard)]
        if writes and whole.shape != shard.shape and not isinstance(shard, torch.nn.Parameter):  # as by `t_`
            everywhere = [Replicate()] * len(shard.placements)
            replicated = local_parts.laid_out(whole.contiguous(), shard.device_mesh, everywhere, whole.shape)
            changeable.become(shard, replicated, is_parameter=False)
            return shard
        if writes:
            _require_same_form(shard, whole)
            self._assign(shard, whole)
            return shard if result is whole else result
        if isinstance(result, np.ndarray) and shard.device.type == shard.device_mesh.device_type:
            result.flags.writeable = False  # on one device, a change to it would change the tensor
        return _GatheredView.wrap(result, whole, functools.partial(self._assign, shard, whole))

    @torch.no_grad()
    def _assign(self, shard: Tensor, new: Tensor) -> None:
        self._before_write()
        with wrappers.functions_off():
            local(shard).copy_(local(self._values.like(new, shard)))
            local_parts.after_write(shard)

    def _set(self, func: Any, x: Tensor, value: Any) -> None:
        """`x.grad = value` shards the value, and `x.data = value` copies it into the shard's memory."""
        attribute = next((name for name in ("data", "grad") if func.__self__ is getattr(Tensor, name)), None)
        if not (attribute and isinstance(value, Tensor) and self._values.owns(x)):
            func(x, value)
        elif attribute == "grad":
            func(x, self._values.like(value, x) if value.shape == x.shape else value)
        elif not any(value is one for one in (x, *shard_aliases.others(x))):
            _require_same_form(x, value)
            shard_aliases.separate(x)
            self._assign(x, value)
            if self._values.is_like(value, x) and value.device == x.device:
                shard_aliases.join(x, value)

    def _swap(self, swap: Original, old: Tensor, new: Tensor) -> None:
        """`Module.to` swaps each DTensor with its converted copy, but FSDP2 needs its shards to stay."""
        if not self._values.owns(old):
            swap(old, new)
            return
        _require_same_form(old, new)
        if new.device == old.device and local(new).data_ptr() != local(old).data_ptr():
            self._assign(old, new)


def _as_leaf(values: Tensor, x: Tensor) -> Tensor:
    """A leaf with these values, which is a parameter if `x` is."""
    if isinstance(x, torch.nn.Parameter):
        return torch.nn.Parameter(values, x.requires_grad)
    return values.requires_grad_(x.requires_grad)


def _reduction(name: str, x: Tensor, args: Any, kwargs: Any) -> Any:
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


class _GatheredView(Tensor):
    """A view of a gathered tensor. A change to it, as in `p.data[0].zero_()`, reaches the shards."""

    origin: tuple[Tensor, Callable[[], None]]

    @classmethod
    def wrap(cls, result: Any, whole: Tensor, write_back: Callable[[], None]) -> Any:
        """`result`, as one of these if it is a view of `whole`."""
        if type(result) is not Tensor or result.requires_grad or result.layout != torch.strided:
            return result
        if result.untyped_storage() is not whole.untyped_storage():
            return result
        view = result.as_subclass(cls)
        view.origin = whole, write_back
        return view

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = list(tensors_in((args, kwargs)))
        if any(type(x) not in (cls, Tensor, torch.nn.Parameter) for x in given):
            return NotImplemented
        with wrappers.functions_off():
            result = func(*args, **(kwargs or {}))
            if not hasattr(given[0], "origin"):
                return result
            whole, write_back = given[0].origin
            if weight_functions.writes(getattr(func, "__name__", "")):
                write_back()
            return cls.wrap(result, whole, write_back)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).clone().__reduce_ex__(protocol)


def _require_same_form(old: Tensor, new: Tensor) -> None:
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        raise InvalidArgumentError(
            f"a sharded {list(old.shape)} in {old.dtype} cannot become a {list(new.shape)} in {new.dtype}",
            hint="resize and convert the model before `run.model`",
        )
