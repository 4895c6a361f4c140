"""Let a sharded model be deep-copied and pickled, both of which FSDP2 refuses.

What sharding and recomputing add to each module is noted, and left out of a copy. A deep copy is then placed
like its original, and a pickle is that of the model on one device.
"""

import contextlib
import copy
import copyreg
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch import nn

_ABSENT, _NAME = object(), "_onemesh_additions"


class _Additions:
    """The class, attributes and hooks that one module has gained. `redo` places a deep copy."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._kind = module, type(module)
        self._attributes: dict[str, tuple[Any, Any]] = {}  # what each was, and what it became
        self._hooks: dict[str, set[int]] = {}
        self.redo: Callable[[nn.Module], None] | None = None

    def note(self, before: dict[str, Any], hooks: dict[str, set[int]]) -> None:
        """Add what the module has gained since it had the attributes `before` and those `hooks`."""
        module = self._module
        # Python asks the instance for these, so the classes of other modules stay as they are.
        ours = {"__reduce_ex__": self._reduce, _NAME: self}
        if not any(kind.__module__.startswith("torch.distributed") for kind in self._kind.__mro__):
            own = getattr(self._kind, "__deepcopy__", None)
            ours["__deepcopy__"] = self._copy if self.redo else own and functools.partial(own, module)
        vars(module).update(ours)
        for name, value in vars(module).items():
            if (old := before.get(name, _ABSENT)) is not value and (old is _ABSENT or callable(value)):
                self._attributes[name] = self._attributes.get(name, (old,))[0], value
        for name, known in hooks.items():
            self._hooks[name] = self._hooks.get(name, set()) | (vars(module)[name].keys() - known)

    def remove(self, module: nn.Module) -> None:
        """Take them from the module, or from a shallow copy of it."""
        state = vars(module)
        for name, (old, new) in self._attributes.items():
            if state.get(name) is new or name.startswith("_"):  # the script may have wrapped `forward`
                state.pop(name, None) if old is _ABSENT else state.update({name: old})
        for name, ours in self._hooks.items():
            for number in ours:
                state[name].pop(number, None)
        module.__class__ = self._kind

    def _copy(self, memo: dict[int, Any]) -> Any:
        make, args, state, *_ = self._reduce(4)
        clone = memo[id(self._module)] = make(*args)
        clone.__setstate__(copy.deepcopy(state, memo))
        if self.redo:
            self.redo(clone)
        return clone

    def _reduce(self, protocol: int) -> Any:
        """Pickle the bare module. The default way to rebuild it insists on the class that FSDP2 gave it."""
        clone = object.__new__(self._kind)
        vars(clone).update(vars(self._module))
        vars(clone).update({name: OrderedDict(vars(clone)[name]) for name in self._hooks})
        self.remove(clone)
        make, args, *rest = cast(Any, clone.__reduce_ex__(protocol))
        if make is copyreg.__newobj__:  # type: ignore[attr-defined]
            make, args = copyreg._reconstructor, (self._kind, object, None)  # type: ignore[attr-defined]
        return make, args, *rest


def _hooks_of(module: nn.Module) -> dict[str, set[int]]:
    return {
        name: set(one) for name, one in vars(module).items() if type(one) is OrderedDict and "hooks" in name
    }


@contextlib.contextmanager
def noted(model: nn.Module, redo: Callable[[nn.Module], None] | None = None) -> Iterator[None]:
    """A block in which all that a model's modules gain is ours. `redo` is called on its deep copies."""
    before = [
        (module, vars(module).get(_NAME) or _Additions(module), dict(vars(module)), _hooks_of(module))
        for module in model.modules()
    ]
    yield
    before[0][1].redo = before[0][1].redo or redo
    for module, additions, attributes, hooks in before:
        if vars(module).keys() != attributes.keys() or _hooks_of(module) != hooks:
            additions.note(attributes, hooks)


def remove(module: nn.Module) -> None:
    """Make a module what it was."""
    if (additions := vars(module).get(_NAME)) is not None:
        additions.remove(module)
