"""Keep the tape running from the first sign of the `meta` device until the models are placed, or one runs."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

from onemesh._torch import compiler, dispatch, meta_device
from onemesh._torch.patches import Original, Patches
from onemesh._util import callsite
from onemesh.job.devices import Device
from onemesh.step.models.meta_tape import Tape

_INITIALISED = "_is_hf_initialized"


class Recording:
    """While it is on, every operator of the script passes through Python, so it ends as early as it can."""

    def __init__(self, device: Device, undo: Patches) -> None:
        self._tape, self._thread = Tape(device), threading.get_ident()
        self._observer = dispatch.Observer(self._tape.record)
        self._on: Patches | None = None
        self._placing = self._wraps_transformers = False
        self._waiting: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._initialised: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        start = compiler.uncompiled(self._start)

        def registered(module: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
            if not torch.compiler.is_dynamo_compiling() and tensor is not None and tensor.is_meta:
                start(module)

        meta_device.on_entering(undo, start)
        undo.enter_context(every_module.register_module_parameter_registration_hook(registered))
        undo.enter_context(every_module.register_module_buffer_registration_hook(registered))
        undo.callback(self._stop)

    @contextlib.contextmanager
    def placing(self) -> Iterator[Tape]:
        """The block in which a model gets its values."""
        self._observer.stop()
        self._placing = True
        try:
            yield self._tape
        finally:
            self._placing = False
            if self._on is not None:
                self._observer.start()
        if not any(tensor.is_meta for module in self._waiting for tensor in _tensors(module, recurse=False)):
            self._stop()

    def _start(self, module: nn.Module | None = None) -> None:
        if self._placing or threading.get_ident() != self._thread or compiler.is_tracing():
            return
        if self._on is None:
            if _is_loading():
                return
            self._on = on = Patches()
            meta_device.show_data(on)
            meta_device.on_skipped_init(on, self._tape.record_init)
            for holder in (torch, torch.random):
                on.wrap(holder, "manual_seed", self._seed)
            on.enter_context(every_module.register_module_forward_pre_hook(compiler.uncompiled(self._called)))
            self._observer.start()
        if module is not None:
            self._waiting.add(module)
        base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
        if base is not None and not self._wraps_transformers:
            self._wraps_transformers = True
            self._on.wrap(base, "init_weights", self._init_weights)

    def _stop(self) -> None:
        """Writes go unseen from now on, so the tape no longer holds."""
        if self._on is not None:
            self._observer.stop()
            self._on.close()
            self._on, self._wraps_transformers = None, False
            self._tape.clear()
            self._waiting.clear()

    def _called(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """A model runs, and not to find a shape for one that is being built."""
        real = any(isinstance(x, torch.Tensor) and not x.is_meta for x in args)
        if real and threading.get_ident() == self._thread and not (self._placing or _defaults_to_meta()):
            self._stop()

    def _seed(self, original: Original, seed: int) -> Any:
        generator = original(seed)
        self._tape.seeded(torch.initial_seed())
        return generator

    def _init_weights(self, original: Original, model: Any) -> None:
        """transformers initialises nothing on `meta`. Do it now, since `__init__` may go on from there."""
        if _defaults_to_meta() and (_is_loading() or not self._initialise(model)):
            for tensor in _tensors(model, recurse=True):
                self._tape.forget(tensor)
        original(model)

    def _initialise(self, model: Any) -> bool:
        # If its marks stayed, a script's own `to_empty` and `init_weights` would give no values.
        unmarked = [module for module in model.modules() if _INITIALISED not in vars(module)]
        for module in unmarked:
            vars(module)[_INITIALISED] = module in self._initialised
        try:
            model.initialize_weights()
        except Exception:  # it reads a value; `_init_weights` is then called on the device
            return False
        finally:
            self._initialised.update(unmarked)
            for module in unmarked:
                del vars(module)[_INITIALISED]
        return True


def _tensors(module: nn.Module, recurse: bool) -> list[torch.Tensor]:
    return [*module.parameters(recurse), *module.buffers(recurse)]


def _defaults_to_meta() -> bool:
    return torch.empty(0).is_meta


def _is_loading() -> bool:
    """`from_pretrained` builds on `meta` too, and fills the model itself."""
    return any(
        frame.f_code.co_name == "from_pretrained" and frame.f_globals["__name__"].startswith("transformers.")
        for frame in callsite.frames()
    )
