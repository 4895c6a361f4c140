"""Keep what a forward writes into a gathered weight, which FSDP2 would free with it, or refuse the write.

A write shows in the version counter of the weight or of its `.data`, which costs no kernel. Now and then a
digest is compared too, for a write that passes both, as one through a pointer does. A weight that is caught
so, or that had to be gathered for a kernel, is compared in every forward from then on.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from onemesh._torch import autograd, fsdp
from onemesh._torch.patches import Patches
from onemesh._util.seeds import key
from onemesh.errors import RankError, UnimplementedError
from onemesh.step.current.step import Step

Tensor = torch.Tensor

_AFTERWARDS = "make the change outside the forward, after the optimizer's step"
_WORDS = {1: torch.uint8, 2: torch.int16}


class Float32:
    """The float32 values of a weight that is gathered in half precision. Its first such use gathers them.

    Attributes:
        values: Those, until the weight's block is freed.
        before: Their digest, from when they were lent to something that may write.
        was_read: Whether they were needed since the last step, and so will be in backward.
        was_cast: Whether the half-precision values were used since then.
    """

    def __init__(self, gather: Callable[[], Tensor]) -> None:
        self._gather = gather
        self.values: Tensor | None = None
        self.before: Tensor | None = None
        self.was_read = self.was_cast = False

    @property
    def is_lent(self) -> bool:
        return self.before is not None

    def read(self) -> Tensor:
        if self.values is None:
            with torch.inference_mode(False), torch.no_grad():
                self.values, self.was_read = self._gather(), True
        return self.values

    def lend(self) -> Tensor:
        if self.before is None:
            self.before = digest_of(self.read())
        return self.read()


class _Watch:
    """A gathered weight as it was last seen, and each `.data` of it with its version."""

    def __init__(self, whole: Tensor) -> None:
        self.storage, self.version = whole.untyped_storage(), autograd.writes(whole)
        self.aliases: list[tuple[Tensor, int]] = []
        self.digest: Tensor | None = None
        self.hides_writes = False
        self.wide: Float32 | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def in_float32(half: Tensor) -> Float32:
    """For a weight that was gathered in half precision."""
    wide: Float32 = vars(half)["_watch"].wide
    return wide


def watch_data(undo: Patches) -> None:
    """Make `.data`, which has a version counter of its own, known to the watch of its weight."""
    real: Any = Tensor.data

    def data(parameter: Tensor) -> Any:
        alias = real.__get__(parameter)
        if (watch := vars(parameter).get("_watch")) is not None and not alias.is_inference():
            watch.aliases.append((alias, autograd.writes(alias)))
        return alias

    undo.set(torch.nn.Parameter, data=property(data, real.__set__))


class Writes:
    """The writes to one model's gathered weights.

    Attributes:
        kept: A digest of each weight that was changed since the ranks last compared them.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self.kept: dict[str, int] = {}
        self._in_use: weakref.WeakSet[Float32] = weakref.WeakSet()
        self._refusal: UnimplementedError | None = None

    def watch(self, path: str, unit: fsdp.Unit, compares: bool) -> None:
        """After a gather, and before a forward that finds the unit gathered."""
        for number, member in enumerate(_plain(unit)):
            whole: Any = member.whole
            watch: _Watch = vars(whole).get("_watch") or vars(whole).setdefault("_watch", _Watch(whole))
            watch.version = autograd.writes(whole)
            watch.digest = digest_of(whole) if compares or watch.hides_writes else None
            if member.is_cast:
                watch.wide = watch.wide or Float32(functools.partial(self._gather, path, member, number))
                self._in_use.add(watch.wide)
                if self._step.passes.running and watch.wide.was_read:
                    watch.wide.read()  # on all ranks, also those whose backward has no use for it

    def _gather(self, path: str, member: fsdp.Member, number: int) -> Tensor:
        like: Any = member.whole
        group, kind = self._step.mesh.shards, f"gathering {_name(path, member)} in float32"
        if group.distinct(number, kind)[1:]:  # ranks with rows of their own may ask for others, or for none
            raise RankError(
                f"all ranks must read the same weights in float32, but only some read {_name(path, member)}",
                hint="run the layer under autocast, or on all ranks",
            )
        return group.stack(member.padded.to(like.device), kind).flatten()[: like.numel()].view(like.shape)

    def settle(self, path: str, unit: fsdp.Unit, shards_written: bool, frees: bool) -> None:
        """Before a unit is freed, and before the script sees its shards again."""
        for member in _plain(unit):
            whole: Any = member.whole
            watch: _Watch = vars(whole)["_watch"]
            lent = _take_back(whole)
            written = autograd.writes(whole) != watch.version
            written |= any(autograd.writes(alias) != version for alias, version in watch.aliases)
            digest = digest_of(whole) if written or watch.digest is not None else None
            if not written and digest is not None and watch.digest is not None:
                written = not torch.equal(digest, watch.digest)
                watch.hides_writes |= written
            watch.hides_writes |= lent
            wide = watch.wide
            if whole.untyped_storage() is not watch.storage or member.is_replaced:
                cure = "write into it, as with `weight.data.copy_(new)`"
                self._refuse(path, member, "puts another tensor in the place of", cure)
            elif written and member.is_cast:
                self._refuse(path, member, "changes a half-precision copy of", _AFTERWARDS)
            elif written or lent:
                self._keep(path, member, whole, digest if written else None)
            elif wide is not None and self._settle_wide(path, member, wide):
                digest = None
            elif shards_written and self._shard_differs(member):
                self._refuse(path, member, "changes the shard, and not the gathered copy, of", _AFTERWARDS)
            watch.aliases.clear()
            watch.version, watch.digest = autograd.writes(whole), digest if watch.hides_writes else None
            if wide is not None and frees:
                wide.values = wide.before = None

    def _settle_wide(self, path: str, member: fsdp.Member, wide: Float32) -> bool:
        """Whether the float32 values were changed."""
        if wide.values is None or wide.before is None or member.whole is None:
            return False
        _take_back(wide.values)
        before, wide.before = wide.before, digest_of(wide.values)
        if torch.equal(before, wide.before):
            return False
        if wide.was_cast:  # backward would get the new values where one device has kept the old
            self._refuse(path, member, "uses in half precision, and then changes,", _AFTERWARDS)
        else:
            self._keep(path, member, wide.values, wide.before)
            member.whole.data.copy_(wide.values)
        return True

    @torch.no_grad()
    def _keep(self, path: str, member: fsdp.Member, values: Tensor, digest: Tensor | None) -> None:
        mine, name = self._own(member, values), _name(path, member)
        member.padded.data[: len(mine)].copy_(mine)
        if digest is not None:
            self.kept[name] = key(self.kept.get(name), digest.tolist())

    def forget_uses(self) -> None:
        """No backward is due."""
        while self._in_use:
            wide = self._in_use.pop()
            wide.was_read = wide.was_cast = False

    def require_alike(self, everyone: list[dict[str, int]]) -> None:
        """Each rank has kept its own slice of what it wrote, so all must have written the same."""
        self.kept = {}
        for name in sorted(set().union(*everyone)):
            if len({one.get(name) for one in everyone}) > 1:
                self._refusal = self._refusal or UnimplementedError(
                    f"the forward of a sharded model changes {name} in place, and differently on each rank, "
                    "as `nn.Embedding(max_norm=...)` does on rows that are each rank's own",
                    hint=f"{_AFTERWARDS}: for `max_norm`, with `weight.data.renorm_(2, 0, max_norm)`",
                )

    def raise_refusal(self) -> None:
        """Called where FSDP2 is between two of its steps."""
        refusal, self._refusal = self._refusal, None
        if refusal is not None:
            raise refusal

    def _refuse(self, path: str, member: fsdp.Member, what: str, hint: str) -> None:
        self._refusal = self._refusal or UnimplementedError(
            f"the forward of a sharded model {what} {_name(path, member)}, which the shards cannot keep",
            hint=hint,
        )

    def _own(self, member: fsdp.Member, values: Any) -> Tensor:
        """Those of a gathered weight's values that are this rank's to hold."""
        length = len(member.padded)
        mine: Tensor = values.detach().flatten()[self._step.mesh.shards.rank * length :][:length]
        return mine

    def _shard_differs(self, member: fsdp.Member) -> bool:
        now = self._own(member, member.whole)
        return bool(((now != member.padded[: len(now)].to(now.device, now.dtype)) & (now == now)).any())


def _plain(unit: fsdp.Unit) -> list[fsdp.Member]:
    """A tensor subclass may gather itself in another form, as torchao's float8 weights do."""
    return [member for member in unit.members if type(member.whole) is torch.nn.Parameter]


def _take_back(values: Tensor) -> bool:
    """Take in what kernels wrote to the split weight that has these `values` here. Whether any got it."""
    exposures = vars(values.untyped_storage()).pop("exposures", ())
    for exposure in exposures:
        exposure.collect(values)
    return bool(exposures)


def digest_of(whole: Tensor) -> Tensor:
    """The wrapping sums of its rows' bits and of its columns'. A wider sum would copy the weight."""
    words = whole.detach().flatten().view(_WORDS.get(whole.element_size(), torch.int32))
    words = words.view(len(whole), len(words) // max(len(whole), 1))
    return torch.cat([words.sum(dim, dtype=words.dtype) for dim in (0, 1)])


def _name(path: str, member: fsdp.Member) -> str:
    return f"the {member.name} of a {type(member.module).__name__}" + (f" in {path}" if path else "")
