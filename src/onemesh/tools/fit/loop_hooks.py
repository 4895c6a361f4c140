"""Hooks in the user's own loops and conditions, by which a fit hurries a script on after its last step.

Then a condition on a counter holds as it would once the counter has got there, and each loop that was
training ends where it would begin another step. `rewritten` puts the hooks in; lines keep their numbers:

```py
for step in steps:            with loops:
    train()                       for step in loops.each(steps):
    if step % 500 == 0:               if loops.on and loops.at(0): break
        evaluate()                    train()
                                      if loops.on and loops.at(1): break
                                      if loops.remainder(step, 500, 0) == 0:
                                          evaluate()
```

Imports no torch, since a rewritten function may be sent to another process.
"""

import ast
import operator
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CodeType
from typing import Any

from onemesh.tools.fit.timing import Step

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "In": lambda member, group: member in group,
    "NotIn": lambda member, group: member not in group,
}
_NUMBERS = (int, float)
_NAME = "__onemesh__"
_TRAINS = re.compile(rb"backward|\.step\(|no_grad|inference_mode|\.eval\(|\.train\(|\.fit\(")
_LONGEST = 1 << 18  # bytes of source
_OF_MODELS = re.compile(r"_?forward\w*|__(init|getitem|getitems)__")
_COMPILERS = re.compile(r"jit|numba|vectorize|triton|script")  # they would not know our name
_ENDS = (ast.Break, ast.Return, ast.Raise)


@dataclass(slots=True)
class _Loop:
    """A loop that is running.

    Attributes:
        trains: A step has ended inside it.
        began: For its running statement: the step, its tasks so far, and the backward passes so far.
        waits: That statement has asked whether a counter has got somewhere.
        is_rare: That statement runs once in many steps, and has done so now.
        computed: A statement of this round has run a matrix product, a backward pass or a step.
        head: How many statements a round has until the last that waits, before any that computes.
        again: It has begun a round since the steps were over.
    """

    trains: bool = False
    began: tuple[Step, int, int] | None = None
    waits: bool = False
    is_rare: bool = False
    computed: bool = False
    head: int = 0
    again: bool = False


class Loops(threading.local):
    """The hooks, with the running loops of one thread.

    Attributes:
        on: This thread has made an optimizer. Until then, loops cost next to nothing.
        steps: Those of the recording.
        passes: The backward passes so far.
        shorten: Once the steps are over: what a `for` gets in place of its iterable.
    """

    def __init__(self) -> None:
        self.on, self.steps, self.passes = False, list[Step](), 0
        self.shorten: Callable[[Any], Iterable[Any]] | None = None
        self._running: list[_Loop] = []
        self._compared: dict[str, tuple[float, float]] = {}

    def __reduce__(self) -> str:
        return "loops"  # with a function that is sent to another process

    def __enter__(self) -> None:
        self._running.append(_Loop())

    def __exit__(self, *error: object) -> None:
        self._close(self._running.pop())

    def end_step(self) -> None:
        """All running loops are loops that train."""
        for loop in self._running:
            loop.trains = True

    def each(self, iterable: Any) -> Any:
        """What a `for` iterates over."""
        return self.shorten(iterable) if self.shorten else iterable

    def at(self, index: int) -> bool:
        """The innermost loop is about to run that statement of its body. Returns whether it is to end."""
        loop = self._running[-1]
        if self.shorten:
            loop.again |= index == 0
            return loop.trains and loop.again and index >= loop.head
        self._close(loop)
        if index == 0:
            loop.computed, loop.head = False, 0
        elif loop.waits and not loop.computed:
            loop.head = index
        loop.began, loop.waits = (self.steps[-1], len(self.steps[-1].tasks), self.passes), False
        return False

    def _close(self, loop: _Loop) -> None:
        """A statement has ended. A rare one, such as a save after step 0, is left out of the step's time."""
        if loop.began is not None and not self.shorten:
            step, start, passes = loop.began
            if step is not self.steps[-1] or passes != self.passes:
                loop.computed = True
            elif loop.is_rare:
                del step.tasks[start:]
            else:
                loop.computed = loop.computed or any(task.flops for task in step.tasks[start:])
        loop.is_rare = False

    def _has_come(self) -> bool:
        """The script asks whether a counter has got somewhere that it has not. Returns whether to say so."""
        loop = self._running[-1]
        loop.waits = True
        return bool(self.shorten and loop.trains)

    def remainder(self, counter: Any, period: Any, wanted: Any) -> Any:
        """`counter % period`, which the script compares with `wanted`."""
        if self.on and self._running and type(counter) is type(period) is int and 0 <= counter < period:
            self._running[-1].is_rare |= counter == wanted == 0 and period > 1 and self._running[-1].trains
            if self._has_come():
                return wanted
        return counter % period

    def compare(self, site: str, kind: str, left: Any, right: Any) -> Any:
        """A comparison in an `if`. A number that has risen since last time is taken to reach the other."""
        result = _COMPARISONS[kind](left, right)
        if self.on and self._running and type(left) in _NUMBERS:
            if type(right) in (list, tuple, set, frozenset) and all(type(one) is int for one in right):
                right = max(right, default=left)
            if type(right) in _NUMBERS:
                low, high = sorted((left, right))
                before, self._compared[site] = self._compared.get(site), (low, high)
                if before and before[0] < low < high == before[1] and self._has_come():
                    return not result
        return result


loops = Loops()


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
        if not isinstance(node.args[0], ast.Starred):  # inside `enumerate`, which would hide the length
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
    """A file's code with the hooks; None if it has no part in the training, or is better left to Python."""
    if len(source) > _LONGEST or not _TRAINS.search(source):
        return None
    try:
        tree = _Rewriter(path).visit(ast.parse(source, path))
        start = int(ast.get_docstring(tree) is not None)
        start += sum(getattr(statement, "module", None) == "__future__" for statement in tree.body)
        tree.body[start:start] = ast.parse(f"from onemesh.tools.fit.loop_hooks import loops as {_NAME}").body
        return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return None
