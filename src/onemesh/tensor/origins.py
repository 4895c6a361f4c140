"""Read from the bytecode where a Python number in a microbatch comes from.

`loss / len(x)` and `loss / 8` may divide by the same int, though their parts add up differently. No type can
tell, since `len` returns only plain ints. The bytecode of the expression can, with the places in it at which
the script has read a count. What it does not explain is `UNKNOWN`, which is never taken for either.
"""

import bisect
import dis
import functools
import os
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

import torch

from onemesh._util import callsite


class Origin(NamedTuple):
    """What is known of one number.

    Attributes:
        power: How often a count of the microbatch is a factor. None if it depends on the rows in another way.
        fixed: Whether it is made of literals, and of what was there before the microbatch.
        count: The count in it, as it was read.
        form: Whether it is that count `itself`, that `plus` a constant, or the `larger` of it and a constant.
        sized: Whether a first dim's size is in it, as `x.size(0)`. Torch reads such a count without telling.
    """

    power: int | None = 0
    fixed: bool = False
    count: Any = None
    form: Literal["itself", "plus", "larger", None] = None
    sized: bool = False

    @property
    def is_guarded(self) -> bool:
        return self.form in ("plus", "larger")


UNKNOWN, FIXED, CHANGING = Origin(), Origin(fixed=True), Origin(None)
_SIZED = Origin(sized=True)


def counted(count: Any) -> Origin:
    return Origin(1, False, count, "itself")


def combined(operator: str, a: Origin, b: Origin) -> Origin:
    """The origin of `a operator b`."""
    if a.power == b.power == 0:
        return FIXED if a.fixed and b.fixed else _SIZED if a.sized or b.sized else UNKNOWN
    if a.power is None or b.power is None or a.is_guarded or b.is_guarded:
        return CHANGING
    if operator in ("*", "/"):
        power = a.power + b.power if operator == "*" else a.power - b.power
        return Origin(power, False, (a if a.power else b).count) if abs(power) == 1 else CHANGING
    if operator in ("+", "-") and a.power == b.power == 1:
        return Origin(1)
    a, b = (b, a) if b.power and operator != "-" else (a, b)
    if operator in ("+", "-", "max") and a.form and not b.power:
        return a._replace(form="larger" if operator == "max" else "plus")
    return CHANGING


class _Step(NamedTuple):
    """A bytecode instruction, alike in all versions of Python. Branches meet at one that `joins`."""

    offset: int
    kind: str
    argument: Any
    effect: int
    joins: bool


_PREFIXES = ("EXTENDED_ARG", "PRECALL", "KW_NAMES", "NOP")
_OPERATORS = {"ADD": "+", "SUBTRACT": "-", "MULTIPLY": "*", "TRUE_DIVIDE": "/"}
_KINDS = {
    "literal": ("LOAD_CONST", "LOAD_SMALL_INT"),
    "load": ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF"),
    "attribute": ("LOAD_ATTR", "LOAD_METHOD"),
    "store": ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"),
    "sequence": ("BUILD_TUPLE", "BUILD_LIST"),
    "unpack": ("UNPACK_SEQUENCE",),
    "null": ("PUSH_NULL",),
}
_FACTORIES = (
    "torch.rand",
    "torch.randn",
    *(a + b for a in ("torch.", ".new_") for b in ("zeros", "ones", "empty")),
)
_CALLS = {"CALL": 0, "CALL_FUNCTION": 0, "CALL_METHOD": 0, "CALL_KW": 1, "CALL_FUNCTION_KW": 1}


def _described(instruction: dis.Instruction) -> tuple[str, Any]:
    name = instruction.opname
    if name in _CALLS:
        return "call", instruction.argval + _CALLS[name]
    if name == "BINARY_OP":
        return "binary", instruction.argrepr.removesuffix("=")
    if name.startswith(("BINARY_", "INPLACE_")) and name != "BINARY_SLICE":
        return "binary", _OPERATORS.get(name.partition("_")[2], name)
    return next((kind for kind, names in _KINDS.items() if name.startswith(names)), ""), instruction.argval


@functools.lru_cache(1024)
def _steps(code: CodeType) -> list[_Step]:
    steps, pending = [], list[dis.Instruction]()
    for instruction in dis.get_instructions(code):
        pending.append(instruction)
        if instruction.opname in _PREFIXES:
            continue
        offset, joins = pending[0].offset, any(one.is_jump_target for one in pending)
        if instruction.opname.count("_FAST") == 2:  # two loads or stores in one
            for half, name in zip(instruction.opname.split("FAST"), instruction.argval, strict=False):
                kind, effect = ("load", 1) if "LOAD" in half else ("store", -1)
                steps.append(_Step(offset, kind, name, effect, joins))
                joins = False
        else:
            effect = sum(dis.stack_effect(one.opcode, one.arg, jump=False) for one in pending)
            steps.append(_Step(offset, *_described(instruction), effect, joins))
        pending = []
    return steps


def _place(frame: FrameType) -> int:
    """The number of the step that a frame is at."""
    return bisect.bisect_right(_steps(frame.f_code), frame.f_lasti, key=lambda step: step.offset) - 1


def _operands(steps: list[_Step], at: int, count: int) -> list[int] | None:
    """The last step of each of the operands of step `at`, and before those the step that precedes them."""
    ends, depth = [at - 1], 0
    while len(ends) <= count:
        if not at or steps[at].joins:
            return None
        at -= 1
        depth += steps[at].effect
        if depth >= len(ends):
            ends.append(at - 1)
    return ends[::-1]


def _callee(steps: list[_Step], at: int) -> str:
    """`len`, `math.sqrt`, or for a method of any other expression, `.item`."""
    at -= steps[at].kind == "null"
    if steps[at].kind != "attribute":
        return str(steps[at].argument) if steps[at].kind == "load" else ""
    owner = steps[at - 1]
    is_module = owner.kind == "load" and owner.argument in ("math", "np", "numpy", "torch")
    return f"{owner.argument if is_module else ''}.{steps[at].argument}"


_PASSES_ON = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(os.path.join(os.path.dirname(torch.__file__), name) for name in ("_tensor.py", "overrides.py")),
)


def caller() -> FrameType:
    """The frame whose arithmetic is running. It may be torch's, as in a loss that is written in Python."""
    for frame in callsite.frames():
        if not frame.f_code.co_filename.startswith(_PASSES_ON):
            break
    return frame


def in_graph(frame: FrameType) -> bool:
    """Whether `torch.compile` wrote the code, in which sizes have become literals."""
    return frame.f_code.co_filename.startswith("<eval_with_key>")


class Origins:
    """Explains the numbers of one microbatch. Make it when that begins."""

    def __init__(self) -> None:
        self.reads: dict[tuple[CodeType, int], Origin] = {}
        self._begun: dict[tuple[int, CodeType], int] = {}
        self._seen: dict[tuple[int, int], Origin] = {}
        self._calls: dict[tuple[CodeType, int], bool] = {}
        for frame in callsite.frames():
            self._begun[id(frame), frame.f_code] = frame.f_lasti

    def note(self, origin: Origin, frame: FrameType) -> None:
        """Know what the step that `frame` is at gives."""
        self.reads[frame.f_code, _place(frame)] = origin

    def of_operand(self, frame: FrameType) -> Origin:
        """That of the number that meets a tensor in the step that `frame` is at."""
        if in_graph(frame):
            return UNKNOWN
        steps, at, self._seen = _steps(frame.f_code), _place(frame), {}
        found = self._of_operands(frame, at)[1]
        found = found[-1:] if steps[at][1:3] == ("binary", "/") else found
        self.note(UNKNOWN, frame)  # its result is a tensor
        return next((one for one in found if one.power != 0), FIXED if FIXED in found else UNKNOWN)

    def scales_a_term(self, frame: FrameType) -> bool:
        """Whether a count of the microbatch is a factor in a plain tensor that `frame` is adding."""
        self._seen = {}
        found = () if in_graph(frame) else self._of_operands(frame, _place(frame))[1]
        return any(one.power != 0 or one.sized for one in found)

    def of_sizes(self, frame: FrameType, count: int) -> list[Origin]:
        """Those of the `count` sizes in the call that `frame` is at, such as `torch.randn(len(x), 4)`."""
        steps, at, self._seen = _steps(frame.f_code), _place(frame), {}
        ends = _operands(steps, at, steps[at].argument) if steps[at].kind == "call" else None
        if ends is None or in_graph(frame):
            return [UNKNOWN] * count
        shape = next((end for end in ends[1:] if steps[end][1:3] == ("sequence", count)), None)
        found = self._of_operands(frame, at if shape is None else shape)[1]
        spread = shape is not None or (len(found) >= count and _callee(steps, ends[0]) in _FACTORIES)
        return found[:count] if spread else [UNKNOWN] * count

    def calls_with_nothing_new(self, frame: FrameType) -> bool:
        """Whether `frame` is at a call such as `torch.rand(1)`, which nothing of the microbatch goes into."""
        steps, at, self._seen = _steps(frame.f_code), _place(frame), {}
        if (frame.f_code, at) not in self._calls:  # a recomputation has other frames around it
            ends = _operands(steps, at, steps[at].argument) if steps[at].kind == "call" else None
            found = [self._of(frame, end - (steps[end].kind == "null")) for end in ends or ()]
            self._calls[frame.f_code, at] = bool(found) and all(one.fixed for one in found)
        return self._calls[frame.f_code, at]

    def _of_operands(self, frame: FrameType, at: int) -> tuple[str, list[Origin]]:
        """The name of what a step calls, and the origins of its operands."""
        steps = _steps(frame.f_code)
        kind, argument = steps[at][1:3]
        count = (
            argument if kind in ("call", "sequence") else {"binary": 2, "store": 1, "attribute": 1}.get(kind)
        )
        if count is None or (ends := _operands(steps, at, count)) is None:
            return "", [UNKNOWN] * 2
        return _callee(steps, ends[0]) if kind == "call" else "", [self._of(frame, end) for end in ends[1:]]

    def _of(self, frame: FrameType, at: int) -> Origin:
        if (id(frame), at) not in self._seen:
            self._seen[id(frame), at] = self._explain(frame, at)
        return self._seen[id(frame), at]

    def _explain(self, frame: FrameType, at: int) -> Origin:
        """The origin of the value that a step leaves."""
        steps, read = _steps(frame.f_code), self.reads.get((frame.f_code, at))
        kind, argument = steps[at][1:3]
        if kind == "literal" or (kind == "attribute" and argument in ("device", "dtype")):
            return FIXED
        if kind == "load":
            return self._of_variable(frame, at, argument)
        if kind == "unpack":  # as the first of `rows, length = x.shape`
            return _SIZED if "shape" in steps[at - 1] or "size" in steps[at - 2] else UNKNOWN
        if kind not in ("binary", "call", "attribute", "sequence"):
            return UNKNOWN
        callee, found = self._of_operands(frame, at)
        fixed = FIXED if all(one.fixed for one in found) else UNKNOWN
        if [step.argument for step in steps[max(at - 2, 0) : at]] in (["shape", 0], ["size", 0]):
            return read or (FIXED if self._of(frame, at - 2).fixed else _SIZED)
        if kind == "binary":
            return read or combined(argument, *found)
        if kind != "call":
            return (
                UNKNOWN if fixed.fixed and kind == "attribute" and self._assigns(frame, argument) else fixed
            )
        if callee in ("len", ".item"):
            return read or (fixed if found else UNKNOWN)
        if callee in ("int", "float") and len(found) == 1:
            return read or found[0]
        if callee == "max" and len(found) == 2:  # a tensor tells of its count when it is compared
            return combined("max", read, FIXED) if read else combined("max", *found)
        if callee in ("min", "abs", "round", "pow") or callee.startswith(("math.", "np.", "numpy.")):
            return CHANGING if read or any(one.power != 0 for one in found) else fixed if found else UNKNOWN
        return UNKNOWN

    def _of_variable(self, frame: FrameType, at: int, name: str) -> Origin:
        home = _home(frame, name)
        if home is None:
            return FIXED
        steps, at = _steps(home.f_code), at if home is frame else _place(home)
        begun = self._begun.get((id(home), home.f_code))
        first = begun if begun is not None and (home is not frame or begun <= steps[at].offset) else -1
        stores = [
            n for n, step in enumerate(steps[:at]) if step[1:3] == ("store", name) and step.offset > first
        ]
        if stores and not any(step.joins for step in steps[stores[-1] + 1 : at + 1]):
            stores = stores[-1:]
        if not stores:
            return FIXED if begun is not None or name == "self" else UNKNOWN
        return UNKNOWN if stores[1:] else self._of_operands(home, stores[0])[1][-1]

    def _assigns(self, frame: FrameType, name: Any) -> bool:
        """Whether a function that runs in the microbatch sets an attribute of that name."""
        for each in callsite.frames(frame):
            code, begun = each.f_code, self._begun.get((id(each), each.f_code))
            steps = _steps(code) if name in code.co_names else ()
            if any(step[1:3] == ("store", name) and step.offset > (begun or -1) for step in steps):
                return True
            if begun is not None:  # its callers are outside the microbatch
                break
        return False


def _home(frame: FrameType, name: str) -> FrameType | None:
    """The running frame that assigns to a variable which `frame` uses."""
    code, outward = frame.f_code, callsite.frames(frame)
    if name in code.co_varnames + code.co_cellvars:
        return frame
    if name in code.co_freevars:
        return next((home for home in outward if name in home.f_code.co_cellvars), None)
    modules = (home for home in outward if home.f_code.co_name == "<module>")
    return next((home for home in modules if home.f_globals is frame.f_globals), None)
