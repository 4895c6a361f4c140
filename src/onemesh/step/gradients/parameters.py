"""The placed models, and the parameters whose gradients a Run sums for them."""

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from onemesh._torch import module_state, wrappers
from onemesh._torch.patches import Patches
from onemesh._util import bucket_plan
from onemesh._util.shards import is_shard
from onemesh._util.strides import is_expanded
from onemesh.errors import InvalidArgumentError
from onemesh.job.comm.agreement import require_same_lists
from onemesh.job.comm.group import Group
from onemesh.tensor import leaves

Tensor = torch.Tensor
Bucket = list[Tensor]

# What a plan of buckets depends on. It is read of each parameter in each step, so it has no Python frame.
_metadata = operator.attrgetter("requires_grad", "dtype", "shape")


class ShardedModel(Protocol):
    """What backward and optimizers need of `models.gathering.Shards`."""

    def unsharded(self) -> dict[int, Tensor]: ...
    def begin_backward(self, graph: leaves.Graph) -> None: ...
    def end_backward(self) -> None: ...
    def reshard(self) -> None: ...


class Trained(NamedTuple):
    """The parameters that require grad, in an order that all ranks share.

    Attributes:
        buckets: For each model, its `dense` ones, in the order in which backward tends to reach them.
        all: The `dense` ones, then the `sparse` embeddings, then the `shards`.
    """

    buckets: list[list[Bucket]]
    dense: list[Tensor]
    sparse: list[Tensor]
    shards: list[Tensor]
    all: list[Tensor]
    dtypes: set[torch.dtype]


class Placed:
    """One placed model. It holds its parameters weakly, so a model that the script drops is freed."""

    def __init__(
        self, module: nn.Module, named: dict[str, nn.Parameter], shards: ShardedModel | None
    ) -> None:
        self.module, self.shards, self._names = weakref.ref(module), shards, list(named)
        self.references: list[Callable[[], Tensor | None]] = [weakref.ref(p) for p in named.values()]
        tables = [m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        sparse = {id(table.weight) for table in tables if table.sparse}
        self._kinds = [
            "shard" if is_shard(p) else "sparse" if id(p) in sparse else "dense" for p in named.values()
        ]
        self._verified = list(map(_metadata, named.values()))
        self._plan(self._verified)

    def add_to(self, trained: Trained, group: Group) -> None:
        """Enter its parameters, after following any freezing, unfreezing or change of dtype."""
        parameters = [
            self._placeholder(index, group.device) if (p := reference()) is None else p
            for index, reference in enumerate(self.references)
        ]
        with wrappers.functions_off():
            metadata = list(map(_metadata, parameters))
        if metadata != self._metadata:
            self._plan(metadata)
        if group.size > 1 and self._metadata != self._verified:
            self._verify(group)
        at = parameters.__getitem__
        trained.buckets.append([list(map(at, bucket.members)) for bucket in self._buckets])
        trained.sparse.extend(map(at, self._indices["sparse"]))
        trained.shards.extend(map(at, self._indices["shard"]))
        trained.dtypes.update(self._dtypes)

    def _plan(self, metadata: list[Any]) -> None:
        self._metadata = metadata
        self._dtypes = {dtype for trained, dtype, _ in metadata if trained}
        self._indices = {
            kind: [index for index, own in enumerate(self._kinds) if own == kind and metadata[index][0]]
            for kind in ("dense", "sparse", "shard")
        }
        self._buckets = bucket_plan.plan(
            [(index, metadata[index][2].numel(), metadata[index][1]) for index in self._indices["dense"]]
        )

    def _verify(self, group: Group) -> None:
        entries = [
            f"{'a trained' if trained else 'a frozen'} {name} in {dtype}"
            for name, (trained, dtype, _) in zip(self._names, self._metadata, strict=True)
        ]
        hint = "freeze, unfreeze and convert parameters on all ranks alike"
        rule = "train the same parameters, but there is"
        require_same_lists(group.exchange, "model", entries, rule, hint, InvalidArgumentError)
        self._verified = self._metadata

    def _placeholder(self, index: int, device: torch.device) -> Tensor:
        """A freed parameter keeps its place in the buckets, since each rank frees it at another time."""
        trained, dtype, shape = self._metadata[index]
        placeholder = torch.empty((), dtype=dtype, device=device).expand(shape).requires_grad_(trained)
        self.references[index] = lambda: placeholder
        return placeholder


class Parameters:
    """The placed models of a Run. `arrived` is called with each parameter that gets a gradient."""

    def __init__(self, arrived: Callable[[Tensor], None], patches: Patches) -> None:
        self._arrived, self._patches = arrived, patches
        self.placed: list[Placed] = []
        self._owners: dict[int, int] = {}  # by the id of a parameter, the number of its model
        self._watched: dict[int, weakref.ref[Tensor]] = {}

    @property
    def shards(self) -> list[ShardedModel]:
        return [placed.shards for placed in self.placed if placed.shards]

    def number(self, module: nn.Module | None) -> int:
        """The number that a model has, or would get next."""
        return next(
            (n for n, placed in enumerate(self.placed) if placed.module() is module), len(self.placed)
        )

    def live(self) -> list[nn.Module]:
        """The models that have not been freed."""
        return [module for placed in self.placed if (module := placed.module()) is not None]

    def owner(self, tensor: Tensor) -> int | None:
        """The number of the placed model that a parameter belongs to."""
        return self._owners.get(id(tensor))

    def owns(self, tensor: Tensor) -> bool:
        return id(tensor) in self._owners

    def trained(self, group: Group) -> Trained:
        """Those that require grad now. The ranks of `group` check that they agree on any change."""
        trained = Trained([], [], [], [], [], set())
        for placed in self.placed:
            placed.add_to(trained, group)
        trained.dense.extend([p for buckets in trained.buckets for bucket in buckets for p in bucket])
        trained.all.extend([*trained.dense, *trained.sparse, *trained.shards])
        return trained

    def buffer_tables(self) -> list[tuple[nn.Module, dict[str, Any]]]:
        """Each module of the models, with its own dict of buffers."""
        return [
            (module, module_state.own_buffers(module)) for model in self.live() for module in model.modules()
        ]

    def refuse_unplaced(self, tensors: Iterable[Tensor]) -> None:
        """Raise if one of some leaves is a parameter of no placed model, and so may differ by rank."""
        for leaf in (leaf for leaf in tensors if isinstance(leaf, nn.Parameter) and not self.owns(leaf)):
            for model in self.live():
                for name in (name for name, member in model.named_parameters() if member is leaf):
                    raise InvalidArgumentError(
                        f"{name} was added to the {type(model).__name__} after run.model",
                        hint="call `run.model(model)` again after adding or replacing parameters",
                    )
            raise InvalidArgumentError(
                f"the loss depends on a parameter {list(leaf.shape)} that belongs to no placed model",
                hint="pass its module to `run.model`, or freeze it with `requires_grad_(False)`",
            )

    def with_unsharded(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """`tensors`, and for each shard the unsharded parameter that autograd meets in its place."""
        unsharded = {key: whole for model in self.shards for key, whole in model.unsharded().items()}
        return [*tensors, *(unsharded[id(tensor)] for tensor in tensors if id(tensor) in unsharded)]

    def reshard(self) -> None:
        """Free the gathered weights of all sharded models, before their shards change."""
        for model in self.shards:
            model.reshard()

    def register(self, module: nn.Module, shards: ShardedModel | None) -> None:
        """Take on a model's parameters, except those that another model has already."""
        number = self.number(module)
        named = {name: p for name, p in module.named_parameters() if self.owner(p) in (None, number)}
        self.placed[number : number + 1] = [Placed(module, named, shards)]
        # One bucket waits for the end of backward anyway, and a hook costs a small model a tenth of its step.
        large = sum(p.numel() * p.element_size() for p in named.values()) >= bucket_plan.BUCKET_BYTES
        for parameter in named.values():
            self.watch(parameter, number, large)

    def release(self, number: int) -> None:
        """Give up a model's parameters, so that another may take them on."""
        placed = self.placed[number]
        for parameter in (reference() for reference in placed.references):
            if parameter is not None and self._owners.pop(id(parameter), None) is not None:
                leaves.drop(parameter)
        self.placed[number] = Placed(nn.Module() if (module := placed.module()) is None else module, {}, None)

    def watch(self, parameter: Tensor, number: int, hooked: bool = True) -> None:
        """Take on a parameter. One that is `hooked` tells of its gradients, also if it is frozen now."""
        if self.owns(parameter):
            return
        key, owners = id(parameter), self._owners
        owners[key], self._watched[key] = number, weakref.ref(parameter, lambda _: owners.pop(key, None))
        leaves.exclude(parameter)
        if hooked and (parameter.is_floating_point() or parameter.is_complex()) and not is_shard(parameter):
            trained = parameter.requires_grad
            hook = parameter.requires_grad_().register_post_accumulate_grad_hook(self._arrived)
            self._patches.enter_context(hook)
            parameter.requires_grad_(trained)


def in_buckets(tensors: list[Tensor], collective: Callable[[Tensor], Any], changes: bool = True) -> None:
    """Run an in-place collective on many tensors, a flat bucket at a time. It `changes` them on this rank."""
    entries = [(index, x.numel(), x.dtype) for index, x in enumerate(tensors) if x.numel()]
    for bucket in bucket_plan.plan(entries):
        members = [tensors[index] for index in bucket.members]
        collective(flat := torch.cat([x.reshape(-1) for x in members]))
        for member, values in zip(members, flat.split(bucket.sizes), strict=True):
            if changes and not is_expanded(member):
                member.copy_(values.view(member.shape))
