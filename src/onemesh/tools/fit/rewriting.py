"""Compile the user's code so that `loops.py` hears of its loops and its counters. Lines keep their numbers.

```py
for step in steps:            with loops:
    train()                       for step in loops.each(steps):
    if step % 500 == 0:               if loops.on and loops.at(0): break
        evaluate()                    train()
                                      if loops.on and loops.at(1): break
                                      if loops.remainder(step, 500, 0) == 0:
                                          evaluate()
```
"""

import ast
import importlib.machinery
import re
from types import CodeType
from typing import Any

from onemesh._torch.patches import Patches
from onemesh._util import callsite
from onemesh.job.launcher import script

_NAME = "__onemesh__"
_TRAINS = re.compile(rb"backward|\.step\(|no_grad|inference_mode|\.eval\(|\.train\(|\.fit\(")
_LONGEST = 1 << 18  # bytes of source
_OF_MODELS = re.compile(r"_?forward\w*|__(init|getitem|getitems)__")
_COMPILERS = re.compile(r"jit|numba|vectorize|triton|script")  # they would not know our name
_ENDS = (ast.Break, ast.Return, ast.Raise)


def _call(method: str, *args: Any) -> ast.expr:
    given = [arg if isinstance(arg, ast.expr) else ast.Constant(arg) for arg in args]
    return ast.Call(ast.Attribute(ast.Name(_NAME, ast.Load()), method, ast.Load()), given, [])


def _is_remainder(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)


def _remainder(node: Any, wanted: ast.expr | int) -> ast.expr:
    return ast.copy_location(_call("remainder", node.left, node.right, wanted), node)


def _is_plain(node: ast.expr) -> bool:
    """Whether it can be evaluated twice."""
    return not any(isinstance(part, ast.Call | ast.NamedExpr | ast.Await) for part in ast.walk(node))


def _each(node: ast.expr) -> ast.expr:
    if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "enumerate" and node.args:
        if not isinstance(node.args[0], ast.Starred):  # it would hide the length
            node.args[0] = _each(node.args[0])
        return node
    return ast.copy_location(_call("each", node), node)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, path: str) -> None:
        self._path = path

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """A generator's loops do not nest in its caller's."""
        yields = any(isinstance(part, ast.Yield | ast.YieldFrom) for part in ast.walk(node))
        compiled = any(_COMPILERS.search(ast.unparse(decorator)) for decorator in node.decorator_list)
        return node if yields or compiled or _OF_MODELS.fullmatch(node.name) else self.generic_visit(node)

    def visit_For(self, node: ast.For | ast.While) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node, ast.For):
            node.iter = _each(node.iter)
        statements, node.body = node.body, []
        for index, statement in enumerate(statements):
            on = ast.Attribute(ast.Name(_NAME, ast.Load()), "on", ast.Load())
            check = ast.If(ast.BoolOp(ast.And(), [on, _call("at", index)]), [ast.Break()], [])
            node.body += [_on_line_of(check, statement), statement]
        block = _on_line_of(ast.With([ast.withitem(ast.Name(_NAME, ast.Load()))], []), node)
        block.body = [node]
        return block  # type: ignore[no-any-return]

    visit_While = visit_For

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> ast.AST:
        self.generic_visit(node)
        if not node.generators[0].is_async:
            node.generators[0].iter = _each(node.generators[0].iter)
        return node

    visit_GeneratorExp = visit_ListComp

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        equals = len(node.ops) == 1 and isinstance(node.ops[0], ast.Eq | ast.NotEq)
        if equals and _is_remainder(node.left) and _is_plain(node.comparators[0]):
            node.left = _remainder(node.left, node.comparators[0])
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        if not isinstance(node.body[-1], _ENDS):  # the end of the training would come before its evaluation
            node.test = self._condition(node.test)
        return self.generic_visit(node)

    def _condition(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.BoolOp):
            node.values = list(map(self._condition, node.values))
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            node.operand = self._condition(node.operand)
        elif _is_remainder(node):
            return _remainder(node, 0)
        elif isinstance(node, ast.Compare) and len(node.ops) == 1 and not _is_remainder(node.left):
            site, kind = f"{self._path}:{node.lineno}:{node.col_offset}", type(node.ops[0]).__name__
            if kind not in ("Is", "IsNot"):
                return ast.copy_location(_call("compare", site, kind, node.left, node.comparators[0]), node)
        return node


def _on_line_of(new: Any, node: ast.stmt) -> Any:
    new.lineno = new.end_lineno = node.lineno
    new.col_offset = new.end_col_offset = node.col_offset
    return new


def rewritten(source: bytes, path: str) -> CodeType | None:
    """A file's code; None if it has no part in the training, or is better left to Python."""
    if len(source) > _LONGEST or not _TRAINS.search(source):
        return None
    try:
        tree = _Rewriter(path).visit(ast.parse(source, path))
        start = int(ast.get_docstring(tree) is not None)
        start += sum(getattr(statement, "module", None) == "__future__" for statement in tree.body)
        tree.body[start:start] = ast.parse(f"from onemesh.tools.fit.loops import loops as {_NAME}").body
        return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return None


def install(patches: Patches) -> None:
    """Rewrite the script, and the user's modules that it imports."""

    def get_code(original: Any, loader: Any, name: str) -> Any:
        is_users = callsite.owner(loader.path) is callsite.Owner.USER
        return (is_users and rewritten(loader.get_data(loader.path), loader.path)) or original(loader, name)

    def compile_script(source: bytes, path: str, *args: Any, **kwargs: Any) -> Any:
        return rewritten(source, path) or compile(source, path, *args, **kwargs)

    patches.wrap(importlib.machinery.SourceFileLoader, "get_code", get_code)
    patches.set(script, compile=compile_script)
