"""TensorBoard, Weights & Biases and MLflow, each through its own library."""

import importlib.util
import json
import sys
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onemesh.errors import InvalidArgumentError, UnavailableError
from onemesh.state.logs.config import Config
from onemesh.state.logs.metrics_file import Purge, Values

# One for each folder: TensorBoard reads no more of a file once there is a newer one.
_writers: "weakref.WeakValueDictionary[Path, Any]" = weakref.WeakValueDictionary()


class Tracker:
    """Gets each step's values. It starts at the first, when it is known whether the job has resumed."""

    name = ""

    def start(self, folder: Path, config: Config, run: str) -> None:
        """Begin the run of that name, or go on with it."""

    def purge(self, purge: Purge) -> None:
        """Hide the steps that a resume has dropped from the file, if the tracker can."""

    def write(self, step: int, values: Values) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Wait until all that was written is stored."""

    def close(self) -> None:
        """End the run, if `start` began it."""


class Function(Tracker):
    def __init__(self, function: Callable[[int, Values], object]) -> None:
        self.name, self._function = getattr(function, "__name__", repr(function)), function

    def write(self, step: int, values: Values) -> None:
        self._function(step, dict(values))


class TensorBoard(Tracker):
    name = "tensorboard"

    def start(self, folder: Path, config: Config, run: str) -> None:
        self._folder, self._config = folder.resolve(), config.values
        self._purged_from, self._hidden = 0, dict[str, Any]()
        self._open()
        self._write_config()

    def purge(self, purge: Purge) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]

        # It forgets only whole steps, so those of the kept values that do not come again are written anew.
        self._purged_from = purge.step - bool(purge.kept)
        self._hidden = {name: value for name, value in purge.kept.items() if name != "step"}
        self._open().file_writer.add_event(
            Event(session_log=SessionLog(status=SessionLog.START)), self._purged_from
        )
        if self._purged_from <= 0:
            self._write_config()

    def _open(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        writer = _writers.get(self._folder)
        if writer is None or writer.file_writer is None:  # another logger has closed it
            # TensorBoard ignores the first purge that it reads, so that is one of nothing.
            writer = _writers[self._folder] = SummaryWriter(str(self._folder), purge_step=sys.maxsize)
        self._writer = writer
        return writer

    def _write_config(self) -> None:
        if self._config:
            self._writer.add_text("config", f"    {json.dumps(self._config)}", 0)

    def write(self, step: int, values: Values) -> None:
        if step != self._purged_from:
            self._restore_hidden()
        for name, value in values.items():
            self._hidden.pop(name, None)
            (self._writer.add_text if isinstance(value, str) else self._writer.add_scalar)(name, value, step)

    def _restore_hidden(self) -> None:
        """Write the values that `purge` had to hide, and that the job has not logged again."""
        hidden, self._hidden = self._hidden, {}
        if hidden:
            self.write(self._purged_from, hidden)

    def flush(self) -> None:
        self._restore_hidden()
        self._writer.flush()

    def close(self) -> None:
        self._restore_hidden()
        self._writer.close()


class WeightsAndBiases(Tracker):
    name = "wandb"

    def start(self, folder: Path, config: Config, run: str) -> None:
        import wandb

        self._ours = wandb.run is None
        typed, sys.argv = sys.argv, config.redact_arguments(sys.argv)  # it records the command line
        try:
            self._client = wandb.run or wandb.init(dir=folder, name=folder.name, id=run, resume="allow")
            self._client.config.update(config.values, allow_val_change=True)
        finally:
            sys.argv = typed
        # Its own steps may only grow, so it would refuse those that a resumed job repeats.
        self._client.define_metric("*", step_metric="step")

    def write(self, step: int, values: Values) -> None:
        self._client.log({"step": step, **values})

    def close(self) -> None:
        if self._ours:
            self._client.finish()


class MLflow(Tracker):
    name = "mlflow"

    def start(self, folder: Path, config: Config, run: str) -> None:
        import mlflow

        self._library, active, earlier = mlflow, mlflow.active_run(), []
        self._ours = active is None
        if active is None:
            earlier = mlflow.search_runs(filter_string=f"tags.onemesh = '{run}'", output_format="list")
            known = earlier[0].info.run_id if earlier else None
            active = mlflow.start_run(known, run_name=folder.name, tags={"onemesh": run})
        self._client, self._run = mlflow.MlflowClient(), active.info.run_id
        if not earlier:  # a run's parameters cannot change
            mlflow.log_params(config.values)

    def write(self, step: int, values: Values) -> None:
        # `mlflow.log_metrics` would first read the whole run, while earlier values are being written to it.
        metric, now = self._library.entities.Metric, int(time.time() * 1000)
        numbers = [metric(name, float(x), now, step) for name, x in values.items() if not isinstance(x, str)]
        self._client.log_batch(self._run, numbers, synchronous=False)

    def flush(self) -> None:
        self._library.flush_async_logging()

    def close(self) -> None:
        self.flush()
        if self._ours:
            self._library.end_run()


_BY_NAME = {kind.name: kind for kind in (TensorBoard, WeightsAndBiases, MLflow)}


def choose(to: Any) -> list[Tracker]:
    """The trackers that the argument of `run.logger` names."""
    found: list[Tracker] = []
    for each in [to] if isinstance(to, str) or callable(to) else to:
        if not callable(each) and each not in list(_BY_NAME):
            raise InvalidArgumentError(
                f"`to` takes {', '.join(_BY_NAME)} and functions of (step, values), not {each!r}"
            )
        if not callable(each) and importlib.util.find_spec(each) is None:
            raise UnavailableError(f"logging to {each} needs its library", hint=f"pip install {each}")
        found.append(Function(each) if callable(each) else _BY_NAME[each]())
    return found
