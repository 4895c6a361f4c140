"""Keep what a forward writes into a gathered weight, which FSDP2 would free with it, or refuse the write.

A write shows in the version counter of the weight or of its `.data`, which costs no kernel. Now and then a
digest is compared too, for a write that passes both, as one through a pointer does. A weight that is caught
so is compared in every forward from then on.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from onemesh._torch import autograd, fsdp, wrappers
from onemesh._torch.patches import Patches
from onemesh._util.seeds import key
from onemesh.errors import UnimplementedError
from onemesh.step.current.step import Step

_AFTERWARDS = "make the change outside the forward, after the optimizer's step"
_COPIES = 4
_WORDS = {1: torch.uint8, 2: torch.int16}


class _Watch:
    """A gathered weight and the tensors that stand for it, each with its version and whether it is a copy."""

    def __init__(self, whole: torch.Tensor) -> None:
        self.storage, self.version = whole.untyped_storage(), autograd.writes(whole)
        self.others: list[tuple[torch.Tensor, int, bool]] = []
        self.joined: list[tuple[torch.Tensor, torch.Tensor]] = []  # copies, each with its first digest
        self.digest: torch.Tensor | None = None
        self.hides_writes = self.copy_changed = False
        vars(self.storage)["_watch"] = weakref.ref(self)

    def add(self, tensor: torch.Tensor, is_copy: bool) -> None:
        with wrappers.functions_off():  # a wrapper may gather itself to answer
            if not tensor.is_inference():  # it has no counter
                self.others.append((tensor, autograd.writes(tensor), is_copy))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def note_join(piece: torch.Tensor, joined: torch.Tensor) -> None:
    """`joined` was gathered along `tensor`. If from a view of a weight, a write to it would be lost."""
    while hasattr(piece, "__tensor_flatten__"):
        piece = getattr(piece, piece.__tensor_flatten__()[0][0])
    watch = vars(piece.untyped_storage()).get("_watch", lambda: None)()
    if watch is not None and joined.dim():
        if len(watch.joined) == _COPIES:  # `generate` holds the root for all its tokens
            watch.copy_changed |= bool(_changes([watch.joined.pop(0)]).any())
        watch.joined.append((joined, _digest(joined)))


class DataWatcher:
    """Makes `.data`, which has a version counter of its own, known to the watch of its weight."""

    def __init__(self, undo: Patches) -> None:
        self._undo, self._kinds = undo, set[type]()
        self._patch(torch.nn.Parameter)

    def stand_in(self, whole: torch.Tensor, wrapper: torch.Tensor) -> torch.Tensor:
        """Watch a wrapper that the model gets for `whole`, and that has no memory of its own."""
        self._patch(type(wrapper))
        vars(wrapper)["_watch"] = watch = vars(whole)["_watch"]
        watch.add(wrapper, True)
        return wrapper

    def _patch(self, kind: type) -> None:
        real: Any = torch.Tensor.data

        def data(tensor: torch.Tensor) -> Any:
            alias = real.__get__(tensor)
            if (watch := vars(tensor).get("_watch")) is not None:
                watch.add(alias, kind is not torch.nn.Parameter)
            return alias

        if kind not in self._kinds:
            self._kinds.add(kind)
            self._undo.set(kind, data=property(data, real.__set__))


class Writes:
    """The writes to one model's gathered weights.

    Args:
        quiet: Gives a block in which our own operators are no part of the step.

    Attributes:
        kept: A digest of each weight that was changed since the ranks last compared them.
    """

    def __init__(self, step: Step, quiet: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._step, self._quiet = step, quiet
        self.kept: dict[str, int] = {}
        self._refusal: UnimplementedError | None = None

    def watch(self, unit: fsdp.Unit, compares: bool) -> None:
        """After a gather, and before a forward that finds the unit gathered."""
        for member in unit.members:
            whole: Any = member.whole
            watch: _Watch = vars(whole).get("_watch") or vars(whole).setdefault("_watch", _Watch(whole))
            watch.version = autograd.writes(whole)
            watch.digest = self._digest(whole) if compares or watch.hides_writes else None

    def settle(self, path: str, unit: fsdp.Unit, shards_written: bool) -> None:
        """Before a unit is freed, and before the script sees its shards again."""
        for member in unit.members:
            whole: Any = member.whole
            watch: _Watch = vars(whole)["_watch"]
            copies = [is_copy for x, version, is_copy in watch.others if autograd.writes(x) != version]
            written = bool(copies) or autograd.writes(whole) != watch.version
            if watch.copy_changed or (watch.joined and self._any(functools.partial(_changes, watch.joined))):
                copies.append(True)
            watch.joined, watch.copy_changed = [], False
            digest = self._digest(whole) if written or watch.digest is not None else None
            if not written and digest is not None and watch.digest is not None:
                written = self._any(functools.partial(torch.ne, digest, watch.digest))
                watch.hides_writes |= written
            watch.others.clear()
            watch.version, watch.digest = autograd.writes(whole), digest if watch.hides_writes else None
            if whole.untyped_storage() is not watch.storage or member.is_replaced:
                cure = "write into it, as with `weight.data.copy_(new)`"
                self._refuse(path, member, "puts another tensor in the place of", cure)
            elif any(copies) or (written and member.is_cast):
                self._refuse(path, member, "changes a half-precision or split copy of", _AFTERWARDS)
            elif written and digest is not None:
                with self._quiet(), torch.no_grad():
                    mine, name = self._own(member), _name(path, member)
                    member.padded.data[: len(mine)].copy_(mine)
                    self.kept[name] = key(self.kept.get(name), digest.tolist())
            elif shards_written and self._any(functools.partial(self._differences, member)):
                self._refuse(path, member, "changes the shard, and not the gathered copy, of", _AFTERWARDS)

    def require_alike(self, everyone: list[dict[str, int]]) -> None:
        """Each rank has kept its own slice of what it wrote, so all must have written the same."""
        self.kept = {}
        for name in sorted(set().union(*everyone)):
            if len({one.get(name) for one in everyone}) > 1:
                self._refusal = self._refusal or UnimplementedError(
                    f"the forward of a sharded model changes {name} in place, and differently on each rank, "
                    "as `nn.Embedding(max_norm=...)` does",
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

    def _own(self, member: fsdp.Member) -> torch.Tensor:
        """The values of the gathered weight that are this rank's to hold."""
        assert member.whole is not None
        length = len(member.padded)
        return member.whole.flatten()[self._step.mesh.shards.rank * length :][:length]

    def _differences(self, member: fsdp.Member) -> torch.Tensor:
        now = self._own(member)
        return (now != member.padded[: len(now)].to(now.device, now.dtype)) & (now == now)

    def _any(self, flags: Callable[[], torch.Tensor]) -> bool:
        with self._quiet(), torch.no_grad():
            return bool(flags().any())

    def _digest(self, whole: torch.Tensor) -> torch.Tensor:
        with self._quiet():
            return _digest(whole)


def _digest(x: torch.Tensor) -> torch.Tensor:
    """The wrapping sums of its rows' bits and of its columns'. A wider sum would copy the weight."""
    words = x.detach().flatten().view(_WORDS.get(x.element_size(), torch.int32))
    words = words.view(len(x), len(words) // max(len(x), 1))
    return torch.cat([words.sum(dim, dtype=words.dtype) for dim in (0, 1)])


def _changes(copies: list[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
    return torch.cat([_digest(copy) != digest for copy, digest in copies])


def _name(path: str, member: fsdp.Member) -> str:
    return f"the {member.name} of a {type(member.module).__name__}" + (f" in {path}" if path else "")
