"""Record each comparison that the user's own code makes, with its operands; in a trial, change its result.

A number that was read from a tensor keeps no sign of that through `float`, NumPy and `math`. So the user's
files are compiled with a call around each comparison, and the ranks' operands show which are their own.
"""

import ast
import builtins
import math
import threading
from collections.abc import Callable
from types import CodeType
from typing import Any

import numpy as np
import torch

from onemesh._torch.patches import Original
from onemesh._util import callsite
from onemesh.tools import rewriting
from onemesh.tools.check.probe import Probe, call_site, called_by_user
from onemesh.tools.check.trace import CallSite, Condition, Operand

NAME = "__onemesh_conditions__"  # the builtin that the rewritten code calls
_TESTS = frozenset({"isnan", "isinf", "isfinite", "isclose", "any", "all", "lt", "le", "gt", "ge"})
_OPERANDS, _RESULTS = 8, 256  # that are kept of one comparison
_FLIPS = 16  # results in a trial; a loop that waits for the true one must end


class _Rewriter(ast.NodeTransformer):
    """`a < b` becomes `result(site, operand(site, a) < operand(site, b))`. Those inside it share its site."""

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
            node.test = _call("guard", site, node.test)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if isinstance(node.ops[0], ast.Is | ast.IsNot | ast.In | ast.NotIn):
            return self.generic_visit(node)

        def wrap_operands() -> None:
            node.left, *node.comparators = map(self._operand, (node.left, *node.comparators))

        keeps_best = bool(self._branches) and _keeps_best(self._branches[-1], node)
        return self._result(node, wrap_operands, keeps_best)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if getattr(node.func, "attr", getattr(node.func, "id", None)) not in _TESTS:
            return self.generic_visit(node)

        def wrap_operands() -> None:
            node.args = [arg if isinstance(arg, ast.Starred) else self._operand(arg) for arg in node.args]
            if isinstance(node.func, ast.Attribute):
                node.func.value = self._operand(node.func.value)

        return self._result(node, wrap_operands, False)

    def _result(self, node: ast.expr, wrap_operands: Callable[[], None], keeps_best: bool) -> ast.AST:
        outer = self._site
        self._site = outer or self._site_of(node, keeps_best)
        self.generic_visit(node)
        wrap_operands()
        site, self._site = self._site, outer
        return node if outer else _call("result", site, node)

    def _site_of(self, node: ast.expr, keeps_best: bool) -> str:
        return f"{self._filename}:{node.lineno}:{node.col_offset}:{keeps_best:d}"

    def _operand(self, node: ast.expr) -> ast.expr:
        return _call("operand", self._site, node)


def _call(method: str, site: str, node: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(NAME, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(function, [ast.Constant(site), node], []), node)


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


def _rewritten(source: Any, path: str) -> CodeType | None:
    """One of the user's files, with a call around each comparison."""
    if callsite.owner(path) is not callsite.Owner.USER:
        return None
    tree = ast.fix_missing_locations(_Rewriter(path).visit(ast.parse(source, path)))
    return compile(tree, path, "exec", dont_inherit=True)


class Conditions:
    """Fills `Trace.conditions`. One that comes twice for a batch is about single rows, and is dropped."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._thread, self._trials = probe, threading.get_ident(), 0
        self._operands: dict[str, list[Any]] = {}
        self._dropped: set[str] = set()

    def install(self) -> None:
        plan, patches = self._probe.plan, self._probe.patches
        if plan.reference is None and plan.records_conditions:
            setattr(builtins, NAME, self)  # for good: exit handlers compare too
            rewriting.install(patches, _rewritten)
        patches.wrap(torch.optim.lr_scheduler.ReduceLROnPlateau, "step", self._plateau)

    def operand(self, site: str, value: Any) -> Any:
        if self._is_watched(site) and len(operands := self._operands.setdefault(site, [])) < _OPERANDS:
            operands.append(value)
        return value

    def result(self, site: str, answer: Any) -> Any:
        values, probe = self._operands.pop(site, None), self._probe
        if not values or not self._is_watched(site):
            return answer
        with probe.paused:
            if not _is_truth(answer) or not (operands := list(filter(None, map(_as_operand, values)))):
                self._dropped.add(site)
                return answer
            if not _note(probe, condition := self._condition(site), operands, bool(answer)):
                self._dropped.add(site)
                del probe.trace.conditions[site]
                return answer
            between_passes = probe.evaluating or bool(probe.current and probe.current.ended)
            condition.keeps_best &= between_passes and site.endswith(":1")
            if self._flips(site, bool(answer)):
                return not answer if type(answer) is bool else ~answer
        return answer

    def guard(self, site: str, answer: Any) -> Any:
        """The test of an `if` was evaluated, though perhaps not this comparison in it."""
        if self._is_watched(site):
            self._condition(site).guarded = True
        return answer

    def _plateau(self, original: Original, scheduler: Any, metrics: Any, *args: Any, **kwargs: Any) -> Any:
        """It acts on its figure many epochs later, so the ranks must give it the same one."""
        if "lightning" not in self._probe.trace.seen or called_by_user():  # Lightning's are known by name
            note_decisive(self._probe, call_site(), metrics, "plateau")
        return original(scheduler, metrics, *args, **kwargs)

    def _is_watched(self, site: str) -> bool:
        probe = self._probe
        begun = site not in self._dropped and (probe.batches or probe.trace.steps or probe.step.forwards)
        return bool(begun) and not probe.paused and threading.get_ident() == self._thread

    def _condition(self, site: str) -> Condition:
        filename, line, *_ = site.rsplit(":", 3)
        return self._probe.trace.conditions.setdefault(site, Condition(callsite.place(filename, int(line))))

    def _flips(self, site: str, answer: bool) -> bool:
        plan = self._probe.plan
        if site != plan.trial:
            return False
        self._trials += 1
        if plan.answer is None:
            return self._probe.rank == plan.ranks - 1 and self._trials <= _FLIPS
        if self._trials > _RESULTS:
            self._probe.stop()
        return answer != plan.answer


def note_decisive(probe: Probe, where: CallSite, value: Any, used_by: str) -> None:
    """Record a figure on which a library acts."""
    with probe.paused:
        if operand := _as_operand(value):
            condition = probe.trace.conditions.setdefault(f"{where} {used_by}", Condition(where, used_by))
            _note(probe, condition, [operand], None)


def _note(probe: Probe, condition: Condition, operands: list[Operand], answer: bool | None) -> bool:
    """False if it has been evaluated at this moment already."""
    if (moment := (probe.number, len(probe.step.backwards), probe.batches)) in condition.results:
        return False
    if len(condition.results) < _RESULTS:
        condition.results[moment] = operands, answer
    return True


def _is_truth(answer: Any) -> bool:
    if type(answer) is torch.Tensor:
        return answer.dtype == torch.bool and answer.numel() == 1 and not answer.is_meta
    return isinstance(answer, bool | np.bool_)


def _as_operand(value: Any) -> Operand | None:
    """A tensor or an array stands for its sum."""
    kind: Any
    if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_complex():
        kind, value = "real" if value.is_floating_point() else "count", value.detach().double().sum()
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind, value = "real" if value.dtype.kind == "f" else "count" if value.ndim else "int", value.sum()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        kind, value = "int" if isinstance(value, int) else "real", max(-1e308, min(value, 1e308))
    else:
        return None
    return Operand(kind, float(value) if math.isfinite(value) else 1e308)
