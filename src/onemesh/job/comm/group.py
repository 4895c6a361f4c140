"""Process groups whose collectives are logged, and which also carry Python objects."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from onemesh.job.comm import gloo_threads, tree, wire
from onemesh.job.comm.call_log import Call, CallLog, Members
from onemesh.job.environment import Identity

T = TypeVar("T")


@dataclass(eq=False)
class Group:
    """Some of a job's ranks. Every method takes the `kind` of the call, which error reports show.

    Attributes:
        rank: This rank's number in the group.
        size: The number of its ranks.
        device: Where this rank's tensors live.
        tensors: The process group for tensors on `device`; None in a group of one, as is the next.
        host: A gloo group for objects and CPU tensors. No call on it touches a GPU.
        call_log: Records every call.
        members: The ranks' numbers in the job; None for all of them.
    """

    rank: int
    size: int
    device: torch.device
    tensors: Any
    host: Any
    call_log: CallLog
    members: Members = None

    def open(self, kind: str, cause: BaseException | None = None) -> Call:
        """Log a call among these ranks. A rank waits for the others inside `with call:`."""
        return self.call_log.open(kind, cause, self.members)

    def start_sum(self, tensor: torch.Tensor, kind: str) -> Callable[[], None]:
        """Start an all-reduce of a contiguous tensor, in place. Call the result to wait for it."""
        if self.size == 1:
            return lambda: None
        call, group = self.open(kind), self._process_group(tensor)
        return functools.partial(
            _wait, call, dist.all_reduce(tensor, group=group, async_op=True), _polls(tensor, group)
        )

    def sum(self, tensor: torch.Tensor, kind: str) -> torch.Tensor:
        """All-reduce a contiguous tensor, in place."""
        self.start_sum(tensor, kind)()
        return tensor

    def stack(self, tensor: torch.Tensor, kind: str) -> torch.Tensor:
        """All-gather tensors of one shape: [...] -> [size, ...]."""
        if self.size == 1:
            return tensor.unsqueeze(0).clone()
        call, group = self.open(kind), self._process_group(tensor)
        result, mine = tensor.new_empty((self.size, *tensor.shape)), tensor.detach().contiguous()
        polls = _polls(tensor, group)
        with call:
            work = dist.all_gather(list(result.unbind()), mine, group=group, async_op=polls)
        if polls:
            _wait(call, work, polls)
        return result

    def broadcast(self, tensor: torch.Tensor, kind: str, source: int = 0) -> torch.Tensor:
        """Overwrite a contiguous tensor with that of the rank `source`."""
        if self.size > 1:
            with self.open(kind):
                dist.broadcast(tensor, group=self._process_group(tensor), group_src=source)
        return tensor

    def all_to_all(self, flat: torch.Tensor, sent: list[int], due: list[int], kind: str) -> torch.Tensor:
        """Send each rank its `sent` elements of a vector, and get its `due` ones."""
        result = flat.new_empty(sum(due))
        with self.open(kind):
            dist.all_to_all_single(result, flat, due, sent, group=self._process_group(flat))
        return result

    def fold(
        self, value: T, merge: Callable[[list[T]], T], kind: str, cause: BaseException | None = None
    ) -> T:
        """All-reduce Python objects with `merge`, at a cost that grows only with the size of the result.

        The values travel as bytes, so keep GPU tensors out of them. `merge` gets neighbouring values, or
        its own results, in rank order. It runs on some ranks only, and so must not raise.
        """
        if self.size == 1:
            return merge([value])
        post = tree.Channel(self.host, self.open(kind, cause))
        parent, children = tree.neighbours(self.rank, self.size)
        from_parent = None if parent is None else post.expect([parent])
        if children:
            value = merge([value, *map(wire.loads, post.expect(children)())])
        data = wire.dumps(value)
        if parent is not None and from_parent is not None:
            post.send([(parent, data)])
            data = bytes(from_parent()[0])
        post.send([(child, data) for child in reversed(children)])
        result: T = wire.loads(data)
        return result

    def exchange(
        self, value: T, kind: str, cause: BaseException | None = None, *, frozen: bool = False
    ) -> list[T]:
        """`all_gather_object`. With `frozen`, the caller changes none, so equal ones may be one object."""
        if self.size == 1:
            return [value]
        values: list[T] = []
        once = functools.cache(wire.loads)
        for data, count, shared in self.fold([(wire.dumps(value), 1, frozen)], _join_runs, kind, cause):
            values += [once(data)] * count if shared else map(wire.loads, [data] * count)
        return values

    def distinct(self, value: T, kind: str) -> list[T]:
        """The ranks' values, each once, in rank order."""
        return self.fold([value], each_once, kind)

    def collect(self, value: T, kind: str, root: int = 0) -> list[T]:
        """`gather_object`: `root` gets all ranks' values, and the others an empty list."""
        if self.size == 1:
            return [value]
        post = tree.Channel(self.host, self.open(kind))
        if self.rank != root:
            post.send([(root, wire.dumps(value))])
            return []
        others = [*map(wire.loads, post.expect([rank for rank in range(self.size) if rank != root])())]
        return [*others[:root], value, *others[root:]]

    def barrier(self, kind: str) -> None:
        """Wait for all ranks, on the host."""
        self.fold(None, lambda values: None, kind)

    def _process_group(self, tensor: torch.Tensor) -> Any:
        return self.tensors if tensor.device.type == self.device.type else self.host


def _polls(tensor: torch.Tensor, group: Any) -> bool:
    return tensor.device.type == "cpu" and gloo_threads.worth_polling(group, tensor.nbytes)


def _wait(call: Call, work: Any, polls: bool) -> None:
    with call:
        if polls:
            gloo_threads.poll(work)
        work.wait()


def each_once(lists: list[list[T]]) -> list[T]:
    """A `merge` that joins lists, and drops what equals an earlier entry."""
    found: list[T] = []
    for entry in itertools.chain.from_iterable(lists):
        if entry not in found:
            found.append(entry)
    return found


def _join_runs(lists: list[list[tuple[bytes, int, bool]]]) -> list[tuple[bytes, int, bool]]:
    """Join run-length encoded lists, so that many ranks with one value send it once."""
    runs = itertools.groupby(itertools.chain.from_iterable(lists), lambda run: (run[0], run[2]))
    return [(data, sum(run[1] for run in alike), frozen) for (data, frozen), alike in runs]


class Job(Group):
    """All ranks. To divide rows, sum gradients or hold shards, ask the `Mesh` for the group that does.

    Attributes:
        identity: This rank's place in the job and on its machine.
        store: The job's key-value store; None in a job of one.
        backend: That of `tensors`.
    """

    def __init__(
        self,
        identity: Identity,
        device: torch.device,
        tensors: Any = None,
        host: Any = None,
        store: dist.Store | None = None,
        call_log: CallLog | None = None,
    ) -> None:
        super().__init__(identity.rank, identity.size, device, tensors, host, call_log or CallLog())
        self.identity, self.store, self.backend = identity, store, "gloo"
