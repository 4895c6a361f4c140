"""The loops that libraries run, which `rewriting.py` does not reach."""

import math
import sys
from collections.abc import Callable
from typing import Any

from onemesh._torch.patches import Patches
from onemesh.tools.fit.loops import loops
from onemesh.tools.imports import when_imported


def end_generation(patches: Patches) -> None:
    """Have Transformers' `generate` end at its greatest length. It would ask tokens without values."""
    left: list[float] = []  # the tokens that the running call has yet to make
    tokens: list[Any] = []

    def count(original: Any, criteria: Any, ids: Any, *args: Any, **kwargs: Any) -> Any:
        left[:] = [(criteria.max_length or math.inf) - ids.shape[-1]]
        return original(criteria, ids, *args, **kwargs)

    def goes_on(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        if not left or left[0] == math.inf:
            return original(*args, **kwargs)
        tokens[:] = tokens or [iter(loops.each(range(int(left[0]))))]
        if left.pop() > 0 and next(tokens[0], None) is not None:
            return True
        tokens.clear()
        return False

    def install(module: Any) -> None:
        if hasattr(module.GenerationMixin, "_has_unfinished_sequences"):
            patches.wrap(module.StoppingCriteriaList, "__call__", count)
            patches.wrap(module.GenerationMixin, "_has_unfinished_sequences", goes_on)

    when_imported("transformers.generation.utils", install)


def hurry(patches: Patches) -> None:
    """Have a `Trainer` and Lightning evaluate and save now, if they ever would, and then stop."""

    def on_step_end(original: Any, handler: Any, args: Any, state: Any, control: Any, **more: Any) -> Any:
        control = original(handler, args, state, control, **more)
        control.should_evaluate |= args.eval_strategy == "steps"
        control.should_save |= args.save_strategy == "steps"
        control.should_training_stop = True
        return control

    def on_advance_end(original: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, fitting = loop.trainer, loop.trainer.fit_loop
        trainer.should_stop, fitting.min_epochs, loop.min_steps = True, 0, None
        trainer.check_val_every_n_epoch = trainer.check_val_every_n_epoch and 1
        return original(loop, *args, **kwargs)

    if callbacks := sys.modules.get("transformers.trainer_callback"):
        patches.wrap(callbacks.CallbackHandler, "on_step_end", on_step_end)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if module := sys.modules.get(f"{package}.loops.training_epoch_loop"):
            patches.wrap(module._TrainingEpochLoop, "on_advance_end", on_advance_end)
