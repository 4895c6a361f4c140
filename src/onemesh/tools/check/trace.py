"""What one run of the script is told (`Plan`), and what each of its ranks records (`Trace`)."""

import enum
import pickle
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from onemesh._util.seeds import key
from onemesh.tools.report import Finding
from onemesh.tools.spread import Spread

CallSite = str | None  # the user's file and line, as in `train.py:47`


class Kind(enum.Enum):
    """The kinds of script. Each value names a module in `adapters/`."""

    RUN = "om_run"  # with `om.Run`, or under `--spread`
    DISTRIBUTED = "distributed"  # DDP, FSDP2, Accelerate, Lightning or the Trainer


class Note(Finding):
    """A finding that does not fail the check."""


@dataclass(frozen=True)
class Plan:
    """One run of the script."""

    kind: Kind
    folder: Path  # for its traces and tensors
    ranks: int
    steps: int  # of the optimizer, after which epochs are cut short
    virtual: bool  # each rank gets a virtual GPU
    spread: Spread | None = None
    reference: "Plan | None" = None  # the recorded run that it follows; None if it records
    nudge: int = 0  # 1 or -1 changes the last bits of the weights, to see what rounding does
    unnudged: "Plan | None" = None  # the run to compare gradients with, if that is not the reference
    first_step: int = 0  # of a script that resumes
    brief: bool = False  # end after `steps`, and not some epochs later
    starts_ranks: bool = False  # the script does, so it is started once, as by `python`
    in_turn: bool = False  # give the ranks' batches one by one, since the script accumulates more on one rank
    padded: bool = False  # give the rows that pad an evaluation too
    records_conditions: bool = True
    trial: str | None = None  # a condition whose result is changed
    answer: bool | None = None  # its result on all ranks; None gives the last rank the opposite of its own

    @property
    def recorded(self) -> "Plan":
        """The run that records: the reference, or this one."""
        return self.reference or self

    def path(self, *parts: object) -> Path:
        return self.folder / "-".join(map(str, parts))

    def derive(self, name: str, **changes: Any) -> "Plan":
        """Another run like this one, in a folder of its own."""
        return replace(self, folder=self.folder / name, **changes)

    def follower(self, name: str, ranks: int, **changes: Any) -> "Plan":
        """A run that starts each step from this one's weights, and compares its values with this one's."""
        return self.derive(name, reference=self, ranks=ranks, **changes)


class Sampler(NamedTuple):
    """A `DistributedSampler`."""

    where: CallSite  # None if a framework has made it
    set_epoch_at: CallSite
    rank: int | None
    num_replicas: int | None


@dataclass
class Loader:
    """A data loader."""

    where: CallSite
    dataset: int  # the same number for all loaders over one data set
    stream: bool = False
    own: bool = True  # the script has made it, and no framework
    passes: int = 0
    length: int | None = None
    length_asked: bool = False  # by the script itself
    dispatched: bool = False  # rank 0 reads the batches of all ranks, as Accelerate may have it do
    batch_size: int = 1
    shuffles: bool = False
    sampler: Sampler | None = None
    size: int = 0  # of the data set, if that is known
    content: list[int] | None = None  # checksums of some samples
    parent_content: list[int] | None = None  # the same of the data set that it is a `Subset` of

    @property
    def origin(self) -> tuple[CallSite, int]:
        """The same for a loader that the script makes anew in each epoch."""
        return self.where, self.dataset

    @property
    def is_divided(self) -> bool:
        """Whether a sampler or a framework gives each rank a share of the rows."""
        return not self.own or (self.sampler is not None and (self.sampler.num_replicas or 1) > 1)


class Figure(NamedTuple):
    """A number of an evaluation: read from a tensor, printed, the result of an all-reduce, or its input."""

    value: float
    where: CallSite
    source: Literal["read", "printed", "reduced", "summed", "gathered", "other"]
    digits: int = 3  # that are significant
    unit: float = 0.0  # the value of the last printed digit


class Collective(NamedTuple):
    """A collective that the script has called, with the numbers that this rank gave to it."""

    where: CallSite
    kind: Literal["summed", "gathered", "other"]
    values: list[float]


@dataclass(eq=False)
class Pass:
    """One loop over a loader."""

    loader: str
    number: int  # among that loader's passes
    where: CallSite
    after: int  # so many optimizer steps
    checksums: list[list[int]] = field(default_factory=list)  # by batch, of each sample
    indices: list[list[int] | None] = field(default_factory=list)  # by batch
    rng_states: list[int | None] = field(default_factory=list)  # by batch, if reading it drew random numbers
    cut_at: int | None = None  # the batches that it gave before it skipped to its last one
    whole: bool = False  # the file of its indices holds the entire epoch
    ended: bool = False
    trains: bool = False
    evaluates: bool = False
    trimmed: bool = False  # the framework drops the rows that pad it
    draws: bool = False  # the script drew random numbers during or after it
    collectives: list[Collective] = field(default_factory=list)  # during or after it
    figures: list[Figure] = field(default_factory=list)  # from its end to the next pass

    def path(self, plan: Plan, rank: int, part: int | str) -> Path:
        """The file of one of its batches, or of its order of indices."""
        return plan.path(rank, key(self.loader), self.number, part)


@dataclass
class Term:
    """A call that reduces a tensor to one differentiable number, such as `cross_entropy`."""

    where: CallSite
    name: str
    value: float
    items: float  # what a mean by this call divides by
    factor: float = 0.0  # the derivative of the loss by it


class Forward(NamedTuple):
    """A call of an outermost module, with gradients."""

    where: CallSite
    module: int  # its number among those
    syncs: bool | None  # False under `no_sync`; None if it holds no DDP wrapper
    shapes: list[list[int]]
    rows: list[int]  # checksums of the first input's


class Draw(NamedTuple):
    """A tensor of random numbers."""

    where: CallSite
    during: Pass
    checksum: int
    shape: list[int]
    bits: float  # of entropy
    is_permutation: bool
    is_mask: bool  # of some kind of dropout
    own_generator: bool  # and not torch's default


@dataclass
class Parameter:
    """One of the optimizer's."""

    name: str
    where: CallSite
    modules: list[int] = field(default_factory=list)  # the outermost ones that hold it
    wrapper: str | None = None  # the call site of its DDP wrapper, or "" if that is unknown
    frozen: bool = False  # when it was wrapped
    sharded: bool = False
    shape: tuple[int, ...] = ()
    finite: bool = True  # its gradient is
    gradient: int | None = None  # a checksum
    weight: int | None = None  # a checksum after the step, unless it is sharded
    error: float = 0.0  # the gradient's relative distance from the reference's
    factor: float | None = None  # from the gradient to the reference's, if nothing else differs


@dataclass
class Step:
    """One optimizer step, with all that led to it."""

    where: CallSite = None
    start: int | None = None  # a checksum of some weights before it
    batch: list[int] | None = None  # the indices or checksums of the last batch before the first backward
    forwards: list[Forward] = field(default_factory=list)
    backwards: list[CallSite] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)
    divisors: list[tuple[float, CallSite]] = field(default_factory=list)  # Python numbers, of the loss
    gathers: list[tuple[CallSite, bool]] = field(default_factory=list)  # with their input's `requires_grad`
    draws: dict[str, Draw] = field(default_factory=dict)
    unmatched_draws: list[CallSite] = field(default_factory=list)  # that could not get the ranks' numbers
    clipped_at: CallSite = None
    norm: float | None = None  # of the gradients, before they were clipped
    rates: list[float] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)
    buffers: dict[str, tuple[str, CallSite, int]] = field(default_factory=dict)  # name, origin and checksum
    scale: float | None = None  # the factor that best turns all gradients into the reference's
    residual: float | None = None  # the share of the reference's that it leaves unexplained
    batch_sizes: set[int] = field(default_factory=set)  # with `om.Run`, of the global batches
    values: dict[str, Any] = field(default_factory=dict)  # with `om.Run`, what followers compare with

    @property
    def last_backward(self) -> CallSite:
        return self.backwards[-1] if self.backwards else self.where

    @property
    def used_terms(self) -> list[Term]:
        """Those that a loss was made of."""
        return [term for term in self.terms if term.factor]

    @property
    def error(self) -> float:
        """The largest of its gradients' distances from the reference's."""
        return max((parameter.error for parameter in self.parameters), default=0.0)


@dataclass
class Comparison:
    """With `om.Run`, how far one value is from the reference's."""

    step: int
    kind: str  # batch, draw, input, output, local_map, loss, reduction, printed, gradient, setting or weight
    name: str  # the same in every run
    what: str  # in words
    where: CallSite
    error: float  # the relative distance
    limit: float  # the distance that rounding explains in any model
    found: Any = None  # for plain numbers, both values
    expected: Any = None
    factor: float | None = None  # from the reference's gradient to this one, if nothing else differs


class Operand(NamedTuple):
    """One number for an operand of a condition. An `int` may be a rank; a `count` comes from data."""

    kind: Literal["real", "count", "int"]
    value: float


@dataclass
class Condition:
    """A comparison in the user's code, such as `loss < 50`, or a figure on which a library acts."""

    where: CallSite
    used_by: str | None = None  # "plateau", "monitor" or "log", for such a figure
    keeps_best: bool = True  # it was always `if loss < best: best = loss`, between passes
    guarded: bool = False  # an `and` may keep a short run from reaching it
    # The operands and the result, by the number of steps, backward calls and batches before it.
    results: dict[tuple[int, int, int], tuple[list[Operand], bool | None]] = field(default_factory=dict)


class Seen(NamedTuple):
    """The first time that something happened."""

    where: CallSite
    step: int
    value: Any


@dataclass
class Trace:
    """All that one rank did."""

    steps: list[Step] = field(default_factory=list)
    step: Step = field(default_factory=Step)  # the one that is under way
    backwards: int = 0
    loaders: dict[str, Loader] = field(default_factory=dict)
    passes: list[Pass] = field(default_factory=list)
    seeds: list[tuple[str, CallSite]] = field(default_factory=list)
    conditions: dict[str, Condition] = field(default_factory=dict)
    comparisons: list[Comparison] = field(default_factory=list)
    seen: dict[str, Seen] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)

    @property
    def was_cut(self) -> bool:
        """Whether the check has cut an epoch short."""
        return any(one.cut_at is not None for one in self.passes)

    @property
    def eps(self) -> float:
        """The rounding error of the 16-bit dtype that the script computes in; 0 if there is none."""
        return float(self.seen["half"].value[1]) if "half" in self.seen else 0.0

    def is_spread(self, plan: Plan) -> bool:
        """Whether the Run is that of `spread`, and not one of the script's own."""
        return plan.spread is not None and "second run" not in self.seen

    def twin(self, one: Pass) -> Pass | None:
        """This trace's record of a pass that another rank, or another run, has made."""
        name = one.loader, one.number
        return next((own for own in self.passes if (own.loader, own.number) == name), None)

    def write(self, plan: Plan, rank: int) -> None:
        """Pickled, since it only passes between the check's own processes, through a private folder."""
        draft = plan.path(rank, "draft")  # the rank may be killed at any time
        draft.write_bytes(pickle.dumps(self))
        draft.replace(plan.path(rank, "trace"))

    @classmethod
    def read(cls, plan: Plan) -> "list[Trace]":
        """Those of all ranks of a run."""
        paths = (plan.path(rank, "trace") for rank in range(plan.ranks))
        return [pickle.loads(path.read_bytes()) if path.exists() else cls() for path in paths]


def same_dataset(traces: list[Trace], name: str) -> bool:
    """Whether an index means the same row on all ranks that have this loader."""
    first, *others = (trace.loaders[name] for trace in traces if name in trace.loaders)
    if any((other.size, other.content) != (first.size, first.content) for other in others):
        return False
    return bool(first.content or first.sampler or not first.own)


def divides_batches(traces: list[Trace]) -> bool:
    """Whether ranks are meant to read the same batch: they divide the model, or each takes its own slice."""
    batch = next((one.checksums[0] for one in traces[0].passes if one.trains), [])
    rows = [trace.steps[0].forwards[0].rows for trace in traces if trace.steps and trace.steps[0].forwards]
    slices = len(rows) > 1 and rows[0] != rows[1] and sum(map(len, rows)) <= len(batch)
    return slices or "tensor parallel" in traces[0].seen
