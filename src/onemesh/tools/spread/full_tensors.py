"""Save sharded weights and optimizer state as one device would."""

import sys
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from onemesh._torch.local_parts import local
from onemesh._torch.patches import Original, Patches
from onemesh._util.shards import is_shard
from onemesh.tools.sandbox.interception import Call, intercept
from onemesh.tools.spread.batches import as_text

Tensor = torch.Tensor
Saved = dict[Any, tuple[Tensor, Tensor]]  # by place: a shard, which keeps the place its own, and the whole

_SAVERS = frozenset({"save_pretrained", "save_model", "load_model", "get_state_dict"})


class FullTensors:
    """A `state_dict` holds shards, which stay the model's own memory. They become whole as they are written.

    Args:
        share: Gives a whole tensor on the host the memory of the machine's first rank.
    """

    def __init__(self, share: Callable[[Tensor], Tensor], patches: Patches) -> None:
        """A script for one device pickles and prints its weights, and finds tied ones by their storage."""
        self._share = share
        self._saved: Saved | None = None
        patches.set(DTensor, __reduce_ex__=lambda x, protocol: self._reduce(x, protocol))
        patches.set(DTensor, __repr__=lambda x: as_text(x.detach().full_tensor(), x))
        for name in "untyped_storage", "storage":
            patches.set(DTensor, **{name: lambda x, name=name: getattr(local(x), name)()})
        patches.wrap(nn.Module, "state_dict", self._state_dict)
        tensors = "safetensors.torch:save(tensors)", "safetensors.torch:save_file(tensors)"
        intercept({"torch:save()": self._save, tensors: self._save_tensors})

    def _whole(self, x: Tensor, saved: Saved) -> Tensor:
        """`x.full_tensor()` on the host, gathered once for tied weights so that they stay tied."""
        mine = local(x)
        place = id(mine.untyped_storage()), x.shape, x.stride(), x.dtype
        if place not in saved:
            saved[place] = mine, self._share(cast(DTensor, x.detach()).full_tensor().cpu())
        return saved[place][1].detach()

    def _reduce(self, x: Tensor, protocol: int) -> Any:
        values = self._whole(x, {} if self._saved is None else self._saved).requires_grad_(x.requires_grad)
        plain = nn.Parameter(values, x.requires_grad) if isinstance(x, nn.Parameter) else values
        return plain.__reduce_ex__(protocol)

    def _save(self, call: Call) -> None:
        before, self._saved = self._saved, {}
        try:
            call.run()
        finally:
            self._saved = before

    def _wholes(self, tensors: dict[str, Any]) -> dict[str, Any]:
        saved: Saved = {}
        return {name: self._whole(x, saved) if is_shard(x) else x for name, x in tensors.items()}

    def _save_tensors(self, call: Call) -> Any:
        return call.run(tensors=self._wholes(call.get("tensors")))

    def _state_dict(self, original: Original, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Hugging Face's savers go by the tensors' addresses and sizes, so they get whole ones."""
        state = original(module, *args, **kwargs)
        if sys._getframe(2).f_code.co_name in _SAVERS:
            state.update(self._wholes(state))
        return state
