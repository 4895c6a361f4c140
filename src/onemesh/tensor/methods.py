"""The attributes and methods of a sharded tensor. Importing this gives them to the class."""

import copy
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onemesh._torch import compiler, functions
from onemesh.tensor import aliases, dispatch, gradients, leaves, rules
from onemesh.tensor.context import context
from onemesh.tensor.counts import Count
from onemesh.tensor.redistribute import conform, resolve, whole
from onemesh.tensor.rules.table import composite, python_rule
from onemesh.tensor.sharded import Sharded, is_sharded, rebind, rewrap, unwrap, wrap

Tensor = torch.Tensor

# These say the same of the shard as of the whole, and need no memory.
_OF_THE_SHARD = """
    dtype device layout is_cuda is_cpu is_meta is_sparse is_quantized is_nested is_mkldnn itemsize is_leaf
    output_nr _version is_floating_point is_complex is_signed is_conj is_neg element_size get_device
    is_inference is_pinned is_shared record_stream
""".split()  # noqa: SIM905


def _made(x: Any) -> Any:
    """`x`, with memory."""
    if x._layout.axis is None and x._layout.lazy is not None:
        x._layout.lazy.make(x, None)
    return x


class _Members:
    """The class's own members. The others go through `dispatch`."""

    _local: Any
    _layout: Any

    @classmethod
    def __torch_function__(cls, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch.call(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch.from_cpp(op, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return [], None

    @staticmethod
    def __tensor_unflatten__(inner: Any, meta: Any, size: Any, stride: Any) -> Any:
        raise NotImplementedError

    @property
    def shape(self) -> Any:
        return self._layout.shape

    def size(self, dim: int | None = None) -> Any:
        shape = self._layout.shape
        return shape if dim is None else shape[dim] if shape else self._local.size(dim)

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    def dim(self) -> int:
        return len(self._layout.shape)

    ndimension = dim

    def numel(self) -> Any:
        return math.prod(self._layout.shape)

    nelement = numel

    @property
    def nbytes(self) -> Any:
        return self.numel() * self._local.element_size()

    def __len__(self) -> int:
        if not self._layout.shape:
            raise TypeError("len() of a 0-d tensor")
        length: int = self._layout.shape[0]
        if context.part is not None and isinstance(length, Count):
            context.part.note(length.real)
        return length

    def __iter__(self: Any) -> Iterator[Tensor]:
        if not self._layout.shape:
            raise TypeError("iteration over a 0-d tensor")
        return iter(torch.unbind(self))

    def stride(self: Any, dim: int | None = None) -> Any:
        if self._layout.axis is None and self._layout.lazy is None:
            strides = self._local.stride()
        else:
            strides = (
                aliases.strides_of(self)
                if self._layout.axis
                else torch.empty(self.shape, device="meta").stride()
            )
        return strides if dim is None else strides[dim]

    def storage_offset(self) -> int:
        return 0 if self._layout.axis else int(self._local.storage_offset())

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        layout, dense = self._layout, bool(self._local.is_contiguous(*args, **kwargs))
        if (
            not dense
            or args
            or kwargs
            or layout.axis is None
            or layout.held.count > 1
            or layout.owners.size < 2
        ):
            return dense
        stand_in = [max(size, 1) for size in self._local.shape], self._local.stride()
        return torch.empty_strided(*stand_in, device="meta").is_contiguous() and aliases.adjoins(
            self._local, layout.dim
        )

    def _is_view(self) -> bool:
        return False

    @property
    def _base(self) -> None:
        return None

    @property
    def T(self: Any) -> Any:
        return self.permute(list(range(self.ndim))[::-1])

    @property
    def mT(self: Any) -> Any:
        return self.transpose(-2, -1)

    @property
    def H(self: Any) -> Any:
        return self.T.conj()

    @property
    def mH(self: Any) -> Any:
        return self.mT.conj()

    @property
    def real(self: Any) -> Any:
        return torch.real(self)

    @property
    def imag(self: Any) -> Any:
        return torch.imag(self)

    @property
    def data(self) -> Any:
        x = _made(self)
        return wrap(x._local.data, x._layout) if x._layout.axis else x.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        plain, layouts = unwrap(x := _made(self))
        if values.shape == x.shape and (layouts[0].axis is not None or plain.grad_fn is not None):
            plain.data = conform(values.detach(), layouts)
            rebind(x, rewrap(plain, layouts))
        else:
            rebind(x, values.detach().requires_grad_(plain.requires_grad))

    @property
    def requires_grad(self) -> bool:
        return bool(self._local.requires_grad)

    @requires_grad.setter
    def requires_grad(self: Any, trains: bool) -> None:
        self.requires_grad_(trains)

    def requires_grad_(self: Any, requires_grad: bool = True) -> Any:
        if self._layout.axis is None and self._layout.lazy is not None:
            self._layout.lazy.decide(self, "", False, True, [])
        unwrap(self)[0].requires_grad_(requires_grad)
        if requires_grad and self.is_leaf:
            leaves.add(self)
        return self

    @property
    def grad(self) -> Any:
        plain, layouts = unwrap(self)  # type: ignore[arg-type]
        return None if plain.grad is None else rewrap(plain.grad, [one for one in layouts if one.axis])

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        plain, layouts = unwrap(self)  # type: ignore[arg-type]
        plain.grad = None if gradient is None else conform(gradient, layouts)

    _grad = grad

    @property
    def grad_fn(self) -> Any:
        return self._local.grad_fn

    @property
    def retains_grad(self) -> bool:
        return bool(self._local.retains_grad)

    def register_hook(self: Any, hook: Callable[[Tensor], Any]) -> Any:
        return gradients.register_hook(_made(self), hook)

    def register_post_accumulate_grad_hook(self: Any, hook: Callable[[Tensor], Any]) -> Any:
        plain, layouts = unwrap(self)
        return plain.register_post_accumulate_grad_hook(lambda leaf: hook(rewrap(leaf, layouts)))

    def retain_grad(self: Any) -> None:
        gradients.retain_grad(self)

    def data_ptr(self: Any) -> int:
        return aliases.exposed(self).data_ptr()

    def untyped_storage(self: Any) -> Any:
        return aliases.exposed(self).untyped_storage()

    def __dlpack__(self: Any, **options: Any) -> Any:
        return aliases.exposed(self).__dlpack__(**options)

    @property
    def __cuda_array_interface__(self: Any) -> Any:
        if not self.is_cuda:
            raise AttributeError("a CPU tensor has no __cuda_array_interface__")
        return aliases.exposed(self).__cuda_array_interface__

    def numpy(self: Any, *, force: bool = False) -> Any:
        array = dispatch.call(Tensor.numpy, (self,), {"force": force})
        if is_sharded(self) and self.is_cpu and context.part is None and type(array.base) is Tensor:
            aliases.lend_array(self, array.base)
        return array

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> Any:
        array = self.numpy()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        with torch.no_grad():
            plain = whole(self).detach()
        return plain.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        if not is_sharded(x := resolve(self)):
            return copy.deepcopy(x, memo)
        plain, layouts = unwrap(x)
        twin = rewrap(copy.deepcopy(plain, memo), layouts)
        return twin.requires_grad_() if twin.requires_grad else twin

    def __repr__(self: Any, **options: Any) -> str:
        if self._layout.axis is None:
            return repr(resolve(self))
        axes = " and ".join(one.axis.name for one in unwrap(self)[1] if one.axis)
        shape = list(map(int, self.shape))
        return f"tensor(<sharded along {axes}>, size={shape}, dtype={self.dtype}, device='{self.device}')"

    def __format__(self: Any, spec: str) -> str:
        return format(resolve(self), spec) if self._layout.axis is None else object.__format__(self, spec)


def _of_the_shard(name: str) -> Any:
    if callable(getattr(Tensor, name)):
        return lambda x, *args, **kwargs: getattr(x._local, name)(*args, **kwargs)
    return property(lambda x: getattr(x._local, name))


def _direct(func: Callable[..., Any]) -> Callable[..., Any]:
    """A method that goes straight to `dispatch`, which saves a third of the cost of `__torch_function__`."""

    def method(*args: Any, **kwargs: Any) -> Any:
        return call(func, args, kwargs)

    call, method.__name__, method.__doc__ = dispatch.call, func.__name__, func.__doc__
    return method


def _install() -> None:
    for name in functions.NATIVE_METHODS:
        func: Any = getattr(Tensor, name, None)
        # With a `__getitem__` in Python, C++ would take a single number for a sequence.
        if name != "__getitem__" and functions.native_name(func) == name and rules.find(func) is not None:
            setattr(Sharded, name, _direct(func))
    for name in _OF_THE_SHARD:
        setattr(Sharded, name, _of_the_shard(name))
    for name, member in vars(_Members).items():
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if isinstance(function, types.FunctionType):
            setattr(Sharded, name, member)
            compiler.only_inline(function)
    compiler.only_inline(Sharded.add)
    own = [name for name in (*_OF_THE_SHARD, *vars(_Members)) if callable(getattr(Sharded, name, None))]
    own.remove("numpy")  # it calls torch's
    composite(" ".join(own))(_unbound)
    python_rule(Sharded.is_contiguous)(lambda *_, **__: _unbound)  # for this one, C++ names the class's own
    rules.find.cache_clear()


def _unbound(func: Callable[..., Any], x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.numel(x)` and `Tensor.size(x)` are the class's own members too."""
    return getattr(x, func.__name__)(*args, **kwargs)


_install()
