"""Change an argument of a composite operator, also where C++ calls it."""

from collections.abc import Callable
from typing import Any

import torch

from onemesh._torch.patches import Patches, operator


def change_argument(patches: Patches, name: str, argument: str, change: Callable[[Any, Any], Any]) -> None:
    """Make an aten operator take `change(value, first argument)` in place of the value of `argument`.
    The check turns dropout off in this way, since RNNs and attention call it from C++. Only `_op_dk` calls a
    composite kernel from Python, and only the schema has the arguments' order.
    """
    op = operator(name)
    place = [one.name for one in op._schema.arguments].index(argument)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if place < len(args):  # the dispatcher leaves out what has its default
            args = (*args[:place], change(args[place], args[0]), *args[place + 1 :])
        return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    for key in ("AutogradCPU", "AutogradCUDA"):
        patches.library_kernels("aten", key, {name: kernel})
