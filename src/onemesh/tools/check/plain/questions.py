"""Hear each comparison that the user's own code makes, with its operands; in a trial, change its answer.

A number that was read from a tensor keeps no mark of that through `float`, NumPy and `math`. So the user's
files are compiled with a call around each comparison, and the ranks' operands show which are their own.
"""

import ast
import builtins
import importlib.machinery
import math
import runpy
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from onemesh._torch.patches import Original, Patches
from onemesh._util import callsite
from onemesh._util.callsite import place
from onemesh.job.launcher import script
from onemesh.tools.check.plain.trace import Facts, State, line

NAME = "__onemesh_questions__"
_TESTS = frozenset({"isnan", "isinf", "isfinite", "isclose", "any", "all", "lt", "le", "gt", "ge"})
_OPERANDS, _MOMENTS = 8, 256  # that are kept of one comparison
_FLIPS = 16  # answers in a trial; a loop that waits for the true one must end


class _Rewriter(ast.NodeTransformer):
    """`a < b` becomes `ask(site, see(site, a) < see(site, b))`. Those inside it share its site."""

    def __init__(self, filename: str) -> None:
        self._filename, self._site, self._branches = filename, "", list[ast.If]()

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        guarded = [self._site_of(test, _keeps_best(node, test)) for test in _guarded(node)]
        self._branches.append(node)
        self.generic_visit(node)
        self._branches.pop()
        for site in guarded:
            function = ast.Attribute(ast.Name(NAME, ast.Load()), "expect", ast.Load())
            node.test = ast.copy_location(ast.Call(function, [ast.Constant(site), node.test], []), node.test)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if isinstance(node.ops[0], ast.Is | ast.IsNot | ast.In | ast.NotIn):
            return self.generic_visit(node)

        def mark() -> None:
            node.left, *node.comparators = map(self._see, (node.left, *node.comparators))

        return self._ask(node, mark, bool(self._branches) and _keeps_best(self._branches[-1], node))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if getattr(node.func, "attr", getattr(node.func, "id", None)) not in _TESTS:
            return self.generic_visit(node)

        def mark() -> None:
            node.args = [arg if isinstance(arg, ast.Starred) else self._see(arg) for arg in node.args]
            if isinstance(node.func, ast.Attribute):
                node.func.value = self._see(node.func.value)

        return self._ask(node, mark, False)

    def _ask(self, node: ast.expr, mark: Callable[[], None], keeps_best: bool) -> ast.AST:
        outer = self._site
        self._site = outer or self._site_of(node, keeps_best)
        self.generic_visit(node)
        mark()
        asked = node if outer else self._call("ask", node)
        self._site = outer
        return asked

    def _site_of(self, node: ast.expr, keeps_best: bool) -> str:
        return f"{self._filename}:{node.lineno}:{node.col_offset}:{keeps_best:d}"

    def _see(self, node: ast.expr) -> ast.expr:
        return self._call("see", node)

    def _call(self, method: str, node: ast.expr) -> ast.expr:
        function = ast.Attribute(ast.Name(NAME, ast.Load()), method, ast.Load())
        return ast.copy_location(ast.Call(function, [ast.Constant(self._site), node], []), node)


def _guarded(branch: ast.If) -> list[ast.Compare]:
    """In `if warm and loss > limit: continue`, the comparisons that a short run may never reach."""

    def calls(node: ast.AST, *names: str) -> bool:
        called = (one.func for one in ast.walk(node) if isinstance(one, ast.Call))
        return any(getattr(one, "attr", getattr(one, "id", None)) in names for one in called)

    leaves = any(isinstance(one, ast.Continue | ast.Break) for one in branch.body)
    if not (isinstance(branch.test, ast.BoolOp) and (leaves or calls(branch, "save", "step"))):
        return []
    tests = [one for one in branch.test.values[1:] if isinstance(one, ast.Compare)]
    orders = ast.Lt | ast.LtE | ast.Gt | ast.GtE
    return [one for one in tests if isinstance(one.ops[0], orders) or calls(one, "min", "max")]


def _keeps_best(branch: ast.If, test: ast.Compare) -> bool:
    """Whether it is of the form `if loss < best - margin: best = loss`, which may act many epochs later."""
    if test not in ast.walk(branch.test):
        return False
    left, right = ({ast.unparse(n) for n in ast.walk(side)} for side in (test.left, test.comparators[0]))
    for node in (node for node in ast.walk(branch) if isinstance(node, ast.Assign)):
        sides = (getattr(side, "elts", [side]) for side in (node.targets[0], node.value))
        for best, new in zip(*(map(ast.unparse, side) for side in sides), strict=False):
            if (best in left and new in right) or (best in right and new in left):
                return True
    return False


def _compile(source: Any, filename: str, mode: str, **_: Any) -> Any:
    if callsite.owner(filename) is callsite.Owner.USER:
        source = ast.fix_missing_locations(_Rewriter(filename).visit(ast.parse(source, filename)))
    return compile(source, filename, mode, dont_inherit=True)


def _get_code(original: Original, loader: Any, name: str) -> Any:
    path = loader.get_filename(name)
    return (
        _compile(loader.get_data(path), path, "exec")
        if callsite.owner(path) is callsite.Owner.USER
        else original(loader, name)
    )


class Questions:
    """Fills `Trace.questions`. One that is asked twice for a batch is about single rows, and is dropped."""

    def __init__(self, state: State, stop: Callable[[], None]) -> None:
        self._state, self._stop, self._asked = state, stop, state.trace.questions
        self._operands: dict[str, list[Any]] = {}
        self._dropped: set[str] = set()
        self._thread, self._trials = threading.get_ident(), 0

    def install(self, patches: Patches) -> None:
        if self._state.plan.records and self._state.plan.asks:
            setattr(builtins, NAME, self)  # for good: exit handlers compare too
            for runner in script, runpy:
                patches.set(runner, compile=_compile)
            patches.wrap(importlib.machinery.SourceFileLoader, "get_code", _get_code)
        patches.wrap(torch.optim.lr_scheduler.ReduceLROnPlateau, "step", self._plateau)

    def see(self, site: str, value: Any) -> Any:
        if self._hears(site) and len(operands := self._operands.setdefault(site, [])) < _OPERANDS:
            operands.append(value)
        return value

    def ask(self, site: str, answer: Any) -> Any:
        operands, state = self._operands.pop(site, None), self._state
        if not operands or not self._hears(site):
            return answer
        with state:
            if not _is_truth(answer) or not (numbers := list(filter(None, map(_number, operands)))):
                self._dropped.add(site)
                return answer
            filename, number, _, keeps_best = site.rsplit(":", 3)
            between = state.looked or bool(state.current and state.current.ended)
            if not self._note(site, place(filename, int(number)), numbers, bool(answer)):
                self._dropped.add(site)
                del self._asked[site]
                return answer
            self._asked[site]["feeds"] &= between and keeps_best == "1"
            if self._changes(site, bool(answer)):
                return not answer if type(answer) is bool else ~answer
        return answer

    def expect(self, site: str, answer: Any) -> Any:
        """Hear of a condition that has this comparison in it."""
        if self._hears(site):
            filename, number, *_ = site.rsplit(":", 3)
            self._entry(site, place(filename, int(number)))["guarded"] = True
        return answer

    def feed(self, where: str | None, value: Any, cause: str) -> None:
        """Hear of a figure on which a library acts."""
        with self._state:
            if number := _number(value):
                self._note(site := f"{where} {cause}", where, [number], None)
                self._asked[site]["cause"] = cause

    def _plateau(self, original: Original, scheduler: Any, metrics: Any, *args: Any, **kwargs: Any) -> Any:
        if "lightning" not in self._state.trace.seen or line(1) == line():  # its own are known by name
            self.feed(line(), metrics, "plateau")
        return original(scheduler, metrics, *args, **kwargs)

    def _hears(self, site: str) -> bool:
        state = self._state
        begun = site not in self._dropped and (state.given or state.trace.steps or state.step.calls)
        return bool(begun) and not state.hidden and threading.get_ident() == self._thread

    def _entry(self, site: str, where: str | None) -> Facts:
        return self._asked.setdefault(site, {"where": where, "feeds": True, "moments": {}})

    def _note(self, site: str, where: str | None, numbers: list[Facts], answer: bool | None) -> bool:
        """False if it was asked at this moment already."""
        state = self._state
        moments = self._entry(site, where)["moments"]
        moment = f"{state.number} {len(state.step.backwards)} {state.given}"
        if moment in moments:
            return False
        if len(moments) < _MOMENTS:
            moments[moment] = {"numbers": numbers, "answer": answer}
        return True

    def _changes(self, site: str, answer: bool) -> bool:
        plan = self._state.plan
        if site != plan.trial:
            return False
        self._trials += 1
        if plan.answer is None:
            return self._state.rank == plan.ranks - 1 and self._trials <= _FLIPS
        if self._trials > _MOMENTS:
            self._stop()
        return answer != plan.answer


def _is_truth(answer: Any) -> bool:
    if type(answer) is torch.Tensor:
        return answer.dtype == torch.bool and answer.numel() == 1 and not answer.is_meta
    return isinstance(answer, bool | np.bool_)


def _number(value: Any) -> Facts | None:
    """One number for an operand. Its kind is `real`; `count`, for other data; or `int`, as a rank is."""
    if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_complex():
        kind, value = "real" if value.is_floating_point() else "count", value.detach().double().sum()
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind, value = "real" if value.dtype.kind == "f" else "count" if value.ndim else "int", value.sum()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        kind, value = "int" if isinstance(value, int) else "real", max(-1e308, min(value, 1e308))
    else:
        return None
    return {"kind": kind, "value": float(value) if math.isfinite(value) else 1e308}
