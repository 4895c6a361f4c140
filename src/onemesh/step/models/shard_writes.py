"""Copy what a forward writes into a gathered weight back to the shards, or refuse the write.

FSDP2 would free it with the gathered weight. A write shows in the version counter of the weight or of its
`.data`, which costs no kernel. Now and then a digest is compared too, for a write that passes both, as one
through a pointer does. A weight that is caught so, or that had to be gathered along `tensor` for a kernel, is
compared in every forward from then on.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from onemesh._torch import autograd, fsdp
from onemesh._torch.patches import Patches
from onemesh._util.seeds import key
from onemesh.errors import RankError, UnimplementedError
from onemesh.job.comm.group import Group
from onemesh.step.current.step import Step

Tensor = torch.Tensor

_AFTERWARDS = "make the change outside the forward, after the optimizer's step"
_WORDS = {1: torch.uint8, 2: torch.int16}


class Float32:
    """The float32 values of a weight that FSDP2 gathers in half precision. Their first use gathers them.

    Attributes:
        values: Those, until the weight's block is freed.
        digest: Theirs, from when they were handed to something that may write.
        was_read: Whether they were needed since the last step, and so will be in backward.
        was_cast: Whether the half-precision values were used since then.
    """

    def __init__(self, step: Step, member: fsdp.Member, number: int) -> None:
        self._step, self._member, self._number = step, member, number
        self.values: Tensor | None = None
        self.digest: Tensor | None = None
        self.was_read = self.was_cast = False

    def read(self) -> Tensor:
        if self.values is None:
            with torch.inference_mode(False), torch.no_grad():
                self.values, self.was_read = self._gather(self._step.mesh.shards), True
        return self.values

    def writable(self) -> Tensor:
        if self.digest is None:
            self.digest = digest_of(self.read())
        return self.read()

    def _gather(self, group: Group) -> Tensor:
        like: Any = self._member.whole
        kind = f"gathering {self._member} in float32"
        if group.distinct(self._number, kind)[1:]:  # ranks with rows of their own may ask for others, or none
            raise RankError(
                f"all ranks must read the same weights in float32, but only some read {self._member}",
                hint="run the layer under autocast, or on all ranks",
            )
        flat = group.stack(self._member.padded.to(like.device), kind).flatten()
        return flat[: like.numel()].view(like.shape)


class _Watch:
    """A gathered weight as it was last seen, and each `.data` of it with its version."""

    def __init__(self, whole: Tensor, float32: Float32 | None) -> None:
        self.storage, self.version, self.float32 = whole.untyped_storage(), autograd.writes(whole), float32
        self.aliases: list[tuple[Tensor, int]] = []
        self.digest: Tensor | None = None
        self.hides_writes = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def in_float32(half: Tensor) -> Float32:
    """For a weight that was gathered in half precision."""
    float32: Float32 = vars(half)["_watch"].float32
    return float32


def watch_data(patches: Patches) -> None:
    """Each `.data` has a version counter of its own, so a write through it does not show in the weight's."""
    real: Any = Tensor.data

    def get(parameter: Tensor) -> Any:
        alias = real.__get__(parameter)
        if (watch := vars(parameter).get("_watch")) is not None and not alias.is_inference():
            watch.aliases.append((alias, autograd.writes(alias)))
        return alias

    patches.set(torch.nn.Parameter, data=property(get, real.__set__))


class Writes:
    """The writes to one model's gathered weights.

    Attributes:
        kept: A digest of each weight that was changed since the ranks last compared them.
        compares: Whether the running forward compares the digests of all weights.
        shards_written: Whether it has written to a shard, of which a gathered copy may exist.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self.kept: dict[str, int] = {}
        self.compares = self.shards_written = False
        self._in_use: weakref.WeakSet[Float32] = weakref.WeakSet()
        self._refusal: UnimplementedError | None = None

    def begin_forward(self, units: Iterable[fsdp.Unit], compares: bool) -> None:
        self.compares = compares
        for unit in units if compares else ():
            if unit.is_whole:
                self.watch(unit)

    def watch(self, unit: fsdp.Unit) -> None:
        """Note how a unit's gathered weights are now."""
        for number, (member, whole) in enumerate(_plain(unit)):
            if (watch := vars(whole).get("_watch")) is None:
                float32 = Float32(self._step, member, number) if member.is_cast else None
                watch = whole._watch = _Watch(whole, float32)
            watch.version = autograd.writes(whole)
            watch.digest = digest_of(whole) if self.compares or watch.hides_writes else None
            if watch.float32 is not None:
                self._in_use.add(watch.float32)
                if self._step.passes.running and watch.float32.was_read:
                    watch.float32.read()  # on all ranks, also those whose backward has no use for it

    def collect(self, units: Iterable[fsdp.Unit]) -> None:
        """Bring the shards up to date, before the script sees them again."""
        for member, whole in (pair for unit in units if unit.is_whole for pair in _plain(unit)):
            self._collect(member, whole, whole._watch)

    def before_free(self, unit: fsdp.Unit) -> None:
        for member, whole in _plain(unit):
            self._collect(member, whole, whole._watch)
            if (float32 := whole._watch.float32) is not None:
                float32.values = float32.digest = None

    def forget_uses(self) -> None:
        """No backward is due, so none will need the values that were read or cast."""
        while self._in_use:
            float32 = self._in_use.pop()
            float32.was_read = float32.was_cast = False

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
        """Errors wait for this call, since one from inside FSDP2's hooks would leave its state broken."""
        refusal, self._refusal = self._refusal, None
        if refusal is not None:
            raise refusal

    def _collect(self, member: fsdp.Member, whole: Tensor, watch: _Watch) -> None:
        exposed = _collect_exposures(whole)
        written = autograd.writes(whole) != watch.version
        written |= any(autograd.writes(alias) != version for alias, version in watch.aliases)
        digest = digest_of(whole) if written or watch.digest is not None else None
        if not written and digest is not None and watch.digest is not None:
            written = not torch.equal(digest, watch.digest)
            watch.hides_writes |= written
        watch.hides_writes |= exposed
        if whole.untyped_storage() is not watch.storage or member.is_replaced:
            cure = "write into it, as with `weight.data.copy_(new)`"
            self._refuse(member, "puts another tensor in the place of", cure)
        elif written and member.is_cast:
            self._refuse(member, "changes a half-precision copy of")
        elif written or exposed:
            self._keep(member, whole, digest if written else None)
        elif watch.float32 is not None and self._collect_float32(member, whole, watch.float32):
            digest = None
        elif self.shards_written and self._shard_differs(member, whole):
            self._refuse(member, "changes the shard, and not the gathered copy, of")
        watch.aliases.clear()
        watch.version, watch.digest = autograd.writes(whole), digest if watch.hides_writes else None

    def _collect_float32(self, member: fsdp.Member, half: Tensor, float32: Float32) -> bool:
        """Returns whether the float32 values were changed."""
        if float32.values is None or float32.digest is None:
            return False
        _collect_exposures(float32.values)
        before, float32.digest = float32.digest, digest_of(float32.values)
        if torch.equal(before, float32.digest):
            return False
        if float32.was_cast:  # backward would get the new values where one device has kept the old
            self._refuse(member, "uses in half precision, and then changes,")
        else:
            self._keep(member, float32.values, float32.digest)
            half.data.copy_(float32.values)
        return True

    @torch.no_grad()
    def _keep(self, member: fsdp.Member, values: Tensor, digest: Tensor | None) -> None:
        mine, name = self._own_slice(member, values), str(member)
        member.padded.data[: len(mine)].copy_(mine)
        if digest is not None:
            self.kept[name] = key(self.kept.get(name), digest.tolist())

    def _refuse(self, member: fsdp.Member, what: str, hint: str = _AFTERWARDS) -> None:
        self._refusal = self._refusal or UnimplementedError(
            f"the forward of a sharded model {what} {member}, which the shards cannot keep", hint=hint
        )

    def _own_slice(self, member: fsdp.Member, values: Tensor) -> Tensor:
        length = len(member.padded)
        return values.detach().flatten()[self._step.mesh.shards.rank * length :][:length]

    def _shard_differs(self, member: fsdp.Member, whole: Tensor) -> bool:
        now = self._own_slice(member, whole)
        return bool(((now != member.padded[: len(now)].to(now.device, now.dtype)) & (now == now)).any())


def _plain(unit: fsdp.Unit) -> list[tuple[fsdp.Member, Any]]:
    """Members and their gathered weights. A subclass, such as torchao's float8, gathers in its own form."""
    return [(member, whole) for member in unit.members if type(whole := member.whole) is torch.nn.Parameter]


def _collect_exposures(values: Tensor) -> bool:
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
