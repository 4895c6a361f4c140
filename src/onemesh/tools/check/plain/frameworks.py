"""The little that a check must know of Accelerate, Lightning and the `Trainer`."""

import functools
import os
import re
from typing import Any

from onemesh._torch.patches import Original, Patches
from onemesh.tools.check.plain.loaders import Loaders
from onemesh.tools.check.plain.losses import Losses
from onemesh.tools.check.plain.trace import State
from onemesh.tools.imports import when_imported


class Frameworks:
    """Each is adapted once the script has imported it."""

    def __init__(self, state: State, loaders: Loaders, losses: Losses, patches: Patches) -> None:
        self._state, self._loaders, self._losses, self._patches = state, loaders, losses, patches

    def install(self) -> None:
        adapters = {
            "accelerate": self._accelerate,
            "transformers.trainer": self._trainer,
            "lightning.pytorch": self._lightning,
            "pytorch_lightning": self._lightning,
            "lightning.fabric": self._fabric,
            "lightning_fabric": self._fabric,
        }
        for name, adapt in adapters.items():
            when_imported(name, adapt)

    def _accelerate(self, module: Any) -> None:
        state = self._state

        def made(original: Original, *args: Any, **kwargs: Any) -> None:
            state.trace.see("accelerate")
            original(*args, **kwargs)

        def trim(original: Original, *args: Any, **kwargs: Any) -> Any:
            with state:
                if state.current is not None:
                    state.current.trimmed = True
                return original(*args, **kwargs)

        def deal(original: Original, loader: Any, *args: Any, **kwargs: Any) -> None:
            original(loader, *args, **kwargs)
            self._loaders.facts(loader.base_dataloader)["dealt"] = not loader.split_batches

        self._patches.wrap(module.Accelerator, "__init__", made)
        self._patches.wrap(module.Accelerator, "gather_for_metrics", trim)
        self._patches.wrap(module.data_loader.DataLoaderDispatcher, "__init__", deal)

    def _trainer(self, module: Any) -> None:
        def made(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
            original(trainer, *args, **kwargs)
            self._state.trace.see(
                "trainer",
                averages=getattr(trainer.args, "average_tokens_across_devices", False),
                own_function=trainer.compute_loss_func is not None,
            )

        self._patches.wrap(module.Trainer, "__init__", made)

    def _fabric(self, module: Any) -> None:
        self._patches.wrap(module.Fabric, "__init__", functools.partial(self._on_all_ranks, module, "fabric"))
        # It was read at the import, which may have come before the ranks were forked.
        self._patches.set(module.utilities.rank_zero.rank_zero_only, rank=int(os.environ.get("RANK", 0)))

    def _lightning(self, module: Any) -> None:
        state, losses = self._state, self._losses

        def end_training_batch(trainer: Any, *_: Any) -> None:
            if state.current is not None and state.current.cut_at is not None:
                trainer.val_check_batch = 1  # it counts batches to find the epoch's end

        def end_evaluation(trainer: Any, *_: Any) -> None:
            for value in trainer.callback_metrics.values():
                losses.figure(value)

        def made(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
            self._on_all_ranks(module, "lightning", original, trainer, *args, **kwargs)
            watcher = module.callbacks.LambdaCallback
            hooks = {"on_validation_end": end_evaluation, "on_test_end": end_evaluation}
            trainer.callbacks.insert(0, watcher(on_train_batch_end=end_training_batch, **hooks))

        self._patches.wrap(module.Trainer, "__init__", made)

    def _on_all_ranks(self, module: Any, name: str, original: Original, *args: Any, **kwargs: Any) -> None:
        """Lightning would start ranks of its own, as many as `devices` says. It takes the check's instead."""
        if name in self._state.trace.seen and kwargs.get("devices") in (1, [0]):  # to test on one device
            kwargs.setdefault("plugins", [module.plugins.environments.LightningEnvironment()])
        else:
            kwargs |= {"devices": self._state.plan.size, "num_nodes": 1}
            if isinstance(strategy := kwargs.get("strategy", "auto"), str):
                kwargs["strategy"] = re.sub("^auto$|^ddp_(spawn|fork|notebook)", "ddp", strategy)
        self._state.trace.see(name)
        original(*args, **kwargs)
