"""Find the blocks of a model: the pieces that are gathered one at a time when it is sharded."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from onemesh.errors import InvalidArgumentError


def find(root: nn.Module, which: Any, *, tied: bool = False) -> dict[str, nn.Module]:
    """The blocks by name, for `shard=True` or a list of classes.

    Unless `tied`, one that shares a parameter with the rest stays with the root, which holds both.
    """
    found = dict(_repeated(root, "")) if which is True else _of_classes(root, which)
    uses = _uses(root)
    return {
        name: block
        for name, block in found.items()
        if tied or all(uses[parameter] == count for parameter, count in _uses(block).items())
    }


def has_forward(module: nn.Module) -> bool:
    """False for a container such as `ModuleList`, which is never called, and so cannot be a block."""
    return type(module).forward is not nn.Module.forward and not isinstance(
        module, nn.ParameterList | nn.ParameterDict
    )


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for member in module.modules() for p in member.parameters(recurse=False))


def _repeated(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost lists. Experts are no blocks, since each rank runs other ones."""
    for name, child in module.named_children():
        if "expert" in name.lower() or not _uses(child):
            continue
        listed = isinstance(module, nn.ModuleList | nn.Sequential) or (not prefix and not has_forward(module))
        holds_list = isinstance(module, nn.Sequential) and any(
            isinstance(m, nn.ModuleList) for m in child.modules()
        )
        if listed and has_forward(child) and not (holds_list and not prefix):
            yield prefix + name, child
        else:
            yield from _repeated(child, f"{prefix}{name}.")


def _of_classes(root: nn.Module, classes: Any) -> dict[str, nn.Module]:
    classes = [classes] if isinstance(classes, type) else classes
    if not isinstance(classes, list | tuple | set) or not all(isinstance(kind, type) for kind in classes):
        raise InvalidArgumentError(
            f"shard must be True, False or a list of module classes, not {classes!r}",
            hint="as in `run.model(model, shard=[TransformerBlock])`",
        )
    members = {name: module for name, module in root.named_modules() if name and _uses(module)}
    for kind in classes:
        if not any(isinstance(module, kind) and has_forward(module) for module in (root, *members.values())):
            present = sorted({type(module).__name__ for module in members.values() if has_forward(module)})
            raise InvalidArgumentError(
                f"shard names {kind.__name__}, but this {type(root).__name__} has no such block with weights",
                hint=f"use shard=True, or some of: {', '.join(present)}",
            )
    kinds: Any = tuple(classes)
    return {name: module for name, module in members.items() if isinstance(module, kinds)}
