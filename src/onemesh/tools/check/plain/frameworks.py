"""The little that a check must know of Accelerate, Lightning and the `Trainer`."""

import functools
import inspect
import os
import re
from typing import Any

from onemesh._torch.patches import Original, Patches
from onemesh._util import callsite
from onemesh._util.callsite import place
from onemesh.tools.check.plain.loaders import Loaders
from onemesh.tools.check.plain.losses import Losses
from onemesh.tools.check.plain.questions import Questions
from onemesh.tools.check.plain.trace import State, Trace, line
from onemesh.tools.check.result import Remark
from onemesh.tools.imports import when_imported

_OF_THE_LOSS = re.compile(
    "token|loss|gradient|accumulation|gather|compares|padding|finite|noise|dropout|norm"
)


def line_that_matters(remark: Remark, trace: Trace) -> str | None:
    """All that a trainer does by itself happens in the one line that starts it. Name another in its place."""
    lines = trace.seen.get("lines", {})
    if remark.where not in lines.get("starts", ()):
        return remark.where
    role = "optimizer" if remark.kind in ("learning-rate", "scheduler") else "settings"
    if _OF_THE_LOSS.search(remark.kind) and "Arguments" not in remark.hint:
        role = "loss"
    return lines.get(role) or lines.get("settings") or remark.where


def _defined(*functions: Any) -> str | None:
    """The line of the first of these that is the user's own."""
    codes = (getattr(inspect.unwrap(function), "__code__", None) for function in functions if function)
    own = (code for code in codes if code and callsite.owner(code.co_filename) is callsite.Owner.USER)
    return next((place(code.co_filename, code.co_firstlineno) for code in own), None)


class Frameworks:
    """Each is adapted once the script has imported it."""

    def __init__(
        self, state: State, loaders: Loaders, losses: Losses, questions: Questions, patches: Patches
    ) -> None:
        self._state, self._loaders, self._losses, self._patches = state, loaders, losses, patches
        self._questions, self._lines = questions, state.trace.seen.setdefault("lines", {"starts": []})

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

    def _starts(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._lines["starts"].append(line())
        return original(*args, **kwargs)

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
            own = _defined(trainer.compute_loss_func, trainer.compute_loss, trainer.model.forward)
            self._lines["loss"] = own or vars(trainer.model).get("_onemesh_made", [None])[-1]
            self._lines.setdefault("settings", line())

        def settings(original: Original, *args: Any) -> None:
            self._lines.setdefault("settings", line())
            original(*args)

        self._patches.wrap(module.Trainer, "__init__", made)
        self._patches.wrap(module.TrainingArguments, "__post_init__", settings)
        for name in "train", "evaluate", "predict":
            self._patches.wrap(module.Trainer, name, self._starts)

    def _fabric(self, module: Any) -> None:
        self._patches.wrap(module.Fabric, "__init__", functools.partial(self._on_all_ranks, module, "fabric"))
        # It was read at the import, which may have come before the ranks were forked.
        self._patches.set(module.utilities.rank_zero.rank_zero_only, rank=int(os.environ.get("RANK", 0)))

    def _lightning(self, module: Any) -> None:
        state, losses = self._state, self._losses
        logged: dict[str, tuple[str | None, bool]] = {}  # each name's line, and whether an evaluation logs it

        def end_training_batch(trainer: Any, *_: Any) -> None:
            if state.current is not None and state.current.cut_at is not None:
                trainer.val_check_batch = 1  # it counts batches to find the epoch's end

        def log(original: Original, model: Any, name: str, *args: Any, **kwargs: Any) -> None:
            logged[name] = line(), not model.trainer.training
            original(model, name, *args, **kwargs)

        def compute(original: Original, metric: Any) -> Any:
            state.blamed = logged.get(metric.meta.name, [None])[0]
            try:
                return original(metric)
            finally:
                state.blamed = None

        def end_epoch(trainer: Any, *_: Any) -> None:
            watchers = *trainer.callbacks, *trainer.lr_scheduler_configs
            monitored = {getattr(watcher, "monitor", None) for watcher in watchers}
            for name, value in trainer.callback_metrics.items():
                losses.figure(value)
                where, evaluates = logged.get(name.removesuffix("_epoch"), (None, False))
                if where and (name in monitored or evaluates):
                    self._questions.feed(where, value, "monitor" if name in monitored else "log")

        def begin(trainer: Any, model: Any) -> None:
            self._lines.update(
                loss=_defined(model.training_step), optimizer=_defined(model.configure_optimizers)
            )

        def made(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
            self._on_all_ranks(module, "lightning", original, trainer, *args, **kwargs)
            watcher = module.callbacks.LambdaCallback
            hooks = dict.fromkeys(("on_validation_end", "on_test_end", "on_train_epoch_end"), end_epoch)
            trainer.callbacks.insert(
                0, watcher(on_fit_start=begin, on_train_batch_end=end_training_batch, **hooks)
            )
            self._lines.setdefault("settings", line())

        self._patches.wrap(module.Trainer, "__init__", made)
        self._patches.wrap(module.LightningModule, "log", log)
        if metric := getattr(module.trainer.connectors.logger_connector.result, "_ResultMetric", None):
            self._patches.wrap(metric, "compute", compute)
        for name in "fit", "validate", "test":
            self._patches.wrap(module.Trainer, name, self._starts)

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
