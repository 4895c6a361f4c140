"""The parameters whose gradients a Run reduces, by model."""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import nn

from onemesh._util import bucket_plan
from onemesh._util.shards import is_shard
from onemesh.errors import InvalidArgumentError
from onemesh.job.comm.agreement import require_same_lists
from onemesh.job.comm.group import Group
from onemesh.tensor import leaves
from onemesh.tensor.leaves import Survey


def _form(parameter: torch.Tensor) -> tuple[Any, ...]:
    return parameter.requires_grad, parameter.dtype, parameter.shape, parameter.is_contiguous()


class Shards(Protocol):
    """What backward and optimizers need of a sharded model."""

    def stand_ins(self) -> dict[int, torch.Tensor]: ...
    def begin_backward(self, found: Survey) -> None: ...
    def end_backward(self) -> None: ...
    def put_away(self) -> None: ...


def gradient_hooks(shard: torch.Tensor) -> OrderedDict[int, Callable[[torch.Tensor], Any]]:
    """What `register_hook` gave a shard. Autograd never meets it, so `run.backward` calls them."""
    hooks: OrderedDict[int, Any] = vars(shard).setdefault("_gradient_hooks", OrderedDict())
    return hooks


def is_ours(hook: Any) -> bool:
    """Whether a leaf's hook may be called with the partial gradient that autograd has."""
    return hasattr(hook, "sees_true") or type(getattr(hook, "__self__", None)).__module__.startswith(
        "onemesh."
    )


class Placed:
    """One placed model. It holds its parameters weakly, so a model that the script drops is freed."""

    def __init__(self, module: nn.Module, named: dict[str, nn.Parameter], shards: Shards | None) -> None:
        self.module, self.shards = weakref.ref(module), shards
        self.names = list(named)
        self.references = [weakref.ref(parameter) for parameter in named.values()]
        sparse = {
            id(m.weight)
            for m in module.modules()
            if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse
        }
        self._kinds = [
            "shard" if is_shard(p) else "sparse" if id(p) in sparse else "dense" for p in named.values()
        ]
        self._form: list[Any] = [_form(parameter) for parameter in named.values()]
        self.verified = self._form
        self._plan()

    def parameters(self) -> list[Any]:
        """The parameters by place; None for one that is gone."""
        return [reference() for reference in self.references]

    def refresh(self) -> list[Any]:
        """`parameters()`, after following any freezing, unfreezing or change of dtype."""
        parameters = self.parameters()
        form = [old if p is None else _form(p) for p, old in zip(parameters, self._form, strict=True)]
        if form != self._form:
            self._form = form
            self._plan()
        return parameters

    def verify(self, group: Group) -> None:
        """After a change of plan, check that all ranks made the same one."""
        if self.verified is not self._form:
            entries = [
                f"{'a trained' if trained else 'a frozen'} {name} in {dtype}"
                for name, (trained, dtype, *_) in zip(self.names, self._form, strict=True)
            ]
            hint = "freeze, unfreeze and convert parameters on all ranks alike"
            rule = "train the same parameters, but there is"
            require_same_lists(group.exchange, "model", entries, rule, hint, InvalidArgumentError)
            self.verified = self._form

    def _plan(self) -> None:
        self.trained = [place for place, (trained, *_) in enumerate(self._form) if trained]
        self.apart = [place for place in self.trained if self._kinds[place] != "dense"]
        self.sparse = [place for place in self.trained if self._kinds[place] == "sparse"]
        self.dtypes = {self._form[place][1] for place in self.trained}
        dense = [place for place in self.trained if self._kinds[place] == "dense"]
        self.strided = [place for place in dense if not self._form[place][3]]
        self.buckets = bucket_plan.plan(
            [(place, self._form[place][2].numel(), self._form[place][1]) for place in dense]
        )


class Parameters:
    """The placed models. `arrived` is called with each parameter that gets a gradient."""

    def __init__(self, arrived: Callable[[torch.Tensor], None], undo: contextlib.ExitStack) -> None:
        self._arrived, self._undo = arrived, undo
        self.placed: list[Placed] = []
        self._owners: dict[int, int] = {}
        self._watched: dict[int, weakref.ref[torch.Tensor]] = {}

    @property
    def shards(self) -> list[Shards]:
        return [placed.shards for placed in self.placed if placed.shards]

    def number(self, module: nn.Module | None) -> int:
        """The number that a model has, or would get next."""
        return next(
            (n for n, placed in enumerate(self.placed) if placed.module() is module), len(self.placed)
        )

    def live(self) -> list[nn.Module]:
        return [module for placed in self.placed if (module := placed.module()) is not None]

    def owner(self, tensor: torch.Tensor) -> int | None:
        """The number of the placed model that a parameter belongs to."""
        return self._owners.get(id(tensor))

    def owns(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._owners

    def refuse_unplaced(self, tensors: Iterable[torch.Tensor]) -> None:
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

    def stand_ins(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """`tensors`, and for each shard the whole parameter that autograd meets in a forward."""
        wholes = {name: whole for shards in self.shards for name, whole in shards.stand_ins().items()}
        return [*tensors, *(wholes[id(tensor)] for tensor in tensors if id(tensor) in wholes)]

    def register(self, module: nn.Module, shards: Shards | None) -> None:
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
        for parameter in placed.parameters():
            if self._owners.pop(id(parameter), None) is not None:
                leaves.drop(parameter)
        self.placed[number] = Placed(nn.Module() if (module := placed.module()) is None else module, {}, None)

    def watch(self, parameter: torch.Tensor, number: int, hooked: bool = True) -> None:
        """Take on a parameter. One that is `hooked` tells of its gradients, also if it is frozen now."""
        if self.owner(parameter) is not None:
            return
        name, owners = id(parameter), self._owners
        owners[name], self._watched[name] = number, weakref.ref(parameter, lambda _: owners.pop(name, None))
        leaves.vouch(parameter)
        if hooked and (parameter.is_floating_point() or parameter.is_complex()) and not is_shard(parameter):
            trained = parameter.requires_grad
            self._undo.callback(
                parameter.requires_grad_().register_post_accumulate_grad_hook(self._arrived).remove
            )
            parameter.requires_grad_(trained)
