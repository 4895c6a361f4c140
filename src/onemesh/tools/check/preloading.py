"""Import a script's frameworks once for all runs of a check, or of a fit."""

import ast
import contextlib
import importlib
import itertools

from onemesh._util.gc_pause import uncollected
from onemesh.job.launcher import forking

_FRAMEWORKS = ("accelerate", "lightning", "peft", "pytorch_lightning", "torchmetrics", "transformers")
_MOST_PARSED = 1 << 18  # characters; the ranks of a longer script import what they need themselves


def preload(source: str) -> None:
    """Import what the script takes from the frameworks before it does anything, such as set variables."""
    if forking.is_declined() or len(source) > _MOST_PARSED:
        return
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the ranks report it
        return
    body = tree.body[1:] if ast.get_docstring(tree) else tree.body
    used: dict[str, list[str]] = {}
    for use in ast.walk(tree):
        if isinstance(use, ast.Attribute) and isinstance(use.value, ast.Name):
            used.setdefault(use.value.id, []).append(use.attr)
    wanted: list[tuple[str, list[str]]] = []
    for node in itertools.takewhile(lambda node: isinstance(node, ast.Import | ast.ImportFrom), body):
        if isinstance(node, ast.ImportFrom):
            wanted.append((node.module or "", [alias.name for alias in node.names]))
        elif isinstance(node, ast.Import):
            wanted += [(alias.name, used.get(alias.asname or alias.name, [])) for alias in node.names]
    with uncollected():
        for name, members in wanted:
            if name.partition(".")[0] in _FRAMEWORKS:
                with contextlib.suppress(Exception):
                    module = importlib.import_module(name)
                    for member in members:  # transformers imports them at their first use
                        getattr(module, member, None)
