"""The little that the check must know of Accelerate, Lightning and Hugging Face's `Trainer`."""

import functools
import inspect
import os
import re
from typing import Any

from onemesh._torch.patches import Original
from onemesh._util import callsite
from onemesh._util.import_hook import when_imported
from onemesh.tools.check.hooks.conditions import note_decisive
from onemesh.tools.check.hooks.dataloader import Loaders
from onemesh.tools.check.hooks.scalars import note_figures
from onemesh.tools.check.hooks.training_step import origin
from onemesh.tools.check.probe import Probe, call_site
from onemesh.tools.check.trace import CallSite


class Trainers:
    """Patches each framework once the script has imported it."""

    def __init__(self, probe: Probe, loaders: Loaders) -> None:
        self._probe, self._loaders, self._patches = probe, loaders, probe.patches

    def install(self) -> None:
        when_imported("accelerate", self._accelerate)
        when_imported("transformers.trainer", self._trainer)
        for name in "lightning.pytorch", "pytorch_lightning":
            when_imported(name, self._lightning)
        for name in "lightning.fabric", "lightning_fabric":
            when_imported(name, self._fabric)

    def _starts(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """All that a trainer does has this call site, so a report names a line that says more."""
        self._probe.see(f"trainer starts at {call_site()}")
        return original(*args, **kwargs)

    def _see_line(self, role: str, where: CallSite) -> None:
        """That line, for a finding about the trainer's loss, optimizer or settings."""
        if role != "settings":  # those of the last model
            self._probe.trace.seen.pop(f"trainer's {role}", None)
        self._probe.see(f"trainer's {role}", where)

    def _accelerate(self, module: Any) -> None:
        probe = self._probe

        def accelerator_made(original: Original, *args: Any, **kwargs: Any) -> None:
            """Cures are worded for the framework that the script uses."""
            probe.see("accelerate")
            original(*args, **kwargs)

        def trim(original: Original, *args: Any, **kwargs: Any) -> Any:
            """It drops the rows that pad an evaluation, so they need no finding."""
            if probe.current is not None:
                probe.current.trimmed = True
            with probe.paused:
                return original(*args, **kwargs)

        def dispatcher_made(original: Original, loader: Any, *args: Any, **kwargs: Any) -> None:
            """Rank 0 then reads for all ranks, so several of its batches make a global one."""
            original(loader, *args, **kwargs)
            self._loaders.record_of(loader.base_dataloader).dispatched = not loader.split_batches

        self._patches.wrap(module.Accelerator, "__init__", accelerator_made)
        self._patches.wrap(module.Accelerator, "gather_for_metrics", trim)
        self._patches.wrap(module.data_loader.DataLoaderDispatcher, "__init__", dispatcher_made)

    def _trainer(self, module: Any) -> None:
        def trainer_made(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
            """A wrong loss's line and cure depend on who computes it, and on how tokens are counted."""
            original(trainer, *args, **kwargs)
            averages = getattr(trainer.args, "average_tokens_across_devices", False)
            self._probe.see("trainer", (averages, trainer.compute_loss_func is not None))
            own = _defined(trainer.compute_loss_func, trainer.compute_loss, trainer.model.forward)
            self._see_line("loss", own or origin(trainer.model).where)
            self._see_line("settings", call_site())

        def settings_made(original: Original, *args: Any) -> None:
            """A finding about a setting names this line."""
            self._see_line("settings", call_site())
            original(*args)

        self._patches.wrap(module.Trainer, "__init__", trainer_made)
        self._patches.wrap(module.TrainingArguments, "__post_init__", settings_made)
        for name in "train", "evaluate", "predict":
            self._patches.wrap(module.Trainer, name, self._starts)

    def _fabric(self, module: Any) -> None:
        """Lightning reads the rank at its import, which may have come before the ranks were forked."""
        self._patches.set(module.utilities.rank_zero.rank_zero_only, rank=int(os.environ.get("RANK", 0)))
        self._patches.wrap(module.Fabric, "__init__", functools.partial(self._on_all_ranks, module, "fabric"))

    def _lightning(self, module: Any) -> None:
        probe = self._probe
        logged: dict[str, tuple[CallSite, bool]] = {}  # each name's line, and whether an evaluation logs it

        def log(original: Original, model: Any, name: str, *args: Any, **kwargs: Any) -> None:
            """Lightning reduces a logged value later, when this line is no longer on the stack."""
            logged[name] = call_site(), not model.trainer.training
            original(model, name, *args, **kwargs)

        def compute(original: Original, metric: Any) -> Any:
            """The collectives of `sync_dist` are made here, and belong to the line that logged the value."""
            probe.on_behalf_of = logged.get(metric.meta.name, [None])[0]
            try:
                return original(metric)
            finally:
                probe.on_behalf_of = None

        def begin_fit(trainer: Any, model: Any) -> None:
            self._see_line("loss", _defined(model.training_step))
            self._see_line("optimizer", _defined(model.configure_optimizers))

        def end_training_batch(trainer: Any, *_: Any) -> None:
            if probe.current is not None and probe.current.cut_at is not None:
                trainer.val_check_batch = 1  # it counts batches to find the epoch's end

        def end_epoch(trainer: Any, *_: Any) -> None:
            watchers = *trainer.callbacks, *trainer.lr_scheduler_configs
            monitored = {getattr(watcher, "monitor", None) for watcher in watchers}
            for name, value in trainer.callback_metrics.items():
                note_figures(probe, value)
                where, evaluates = logged.get(name.removesuffix("_epoch"), (None, False))
                if where and (name in monitored or evaluates):
                    note_decisive(probe, where, value, "monitor" if name in monitored else "log")

        def add_callback(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
            """It takes the check's ranks, and gets a callback that sees what it logs and monitors."""
            self._on_all_ranks(module, "lightning", original, trainer, *args, **kwargs)
            hooks = dict.fromkeys(("on_validation_end", "on_test_end", "on_train_epoch_end"), end_epoch)
            hooks |= {"on_fit_start": begin_fit, "on_train_batch_end": end_training_batch}
            trainer.callbacks.insert(0, module.callbacks.LambdaCallback(**hooks))
            self._see_line("settings", call_site())

        self._patches.wrap(module.Trainer, "__init__", add_callback)
        self._patches.wrap(module.LightningModule, "log", log)
        if result_metric := getattr(module.trainer.connectors.logger_connector.result, "_ResultMetric", None):
            self._patches.wrap(result_metric, "compute", compute)
        for name in "fit", "validate", "test":
            self._patches.wrap(module.Trainer, name, self._starts)

    def _on_all_ranks(self, module: Any, name: str, original: Original, *args: Any, **kwargs: Any) -> None:
        """Lightning would start ranks of its own, as many as `devices` says. It takes the check's instead."""
        if name in self._probe.trace.seen and kwargs.get("devices") in (1, [0]):  # to test on one device
            kwargs.setdefault("plugins", [module.plugins.environments.LightningEnvironment()])
        else:
            kwargs |= {"devices": self._probe.plan.ranks, "num_nodes": 1}
            if isinstance(strategy := kwargs.get("strategy", "auto"), str):
                kwargs["strategy"] = re.sub("^auto$|^ddp_(spawn|fork|notebook)", "ddp", strategy)
        self._probe.see(name)
        original(*args, **kwargs)


def _defined(*functions: Any) -> CallSite:
    """The line of the first of these that is the user's own."""
    codes = (getattr(inspect.unwrap(function), "__code__", None) for function in functions if function)
    own = (code for code in codes if code and callsite.owner(code.co_filename) is callsite.Owner.USER)
    return next((callsite.place(code.co_filename, code.co_firstlineno) for code in own), None)
