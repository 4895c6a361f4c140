"""`om.Logger`: takes a step's values, and passes them on to the file, the terminal and the trackers."""

import functools
import numbers
import operator
import os
import secrets
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from onemesh._util.callsite import warn_here
from onemesh.errors import Error, InvalidArgumentError, UnavailableError
from onemesh.job.comm.group import Job
from onemesh.job.deferred import Deferred
from onemesh.state.logs import trackers
from onemesh.state.logs.config import Config, write_config
from onemesh.state.logs.metrics_file import MetricsFile, Position, Values
from onemesh.state.logs.progress_line import ProgressLine
from onemesh.state.logs.redaction import redact
from onemesh.state.logs.step_stats import Pace, StepStats
from onemesh.tensor import redistribute

T = TypeVar("T")


class Logger:
    """Writes rank 0's metrics to `metrics.jsonl` and to trackers. `run.logger` makes one.

    Example:
        ```py
        log = run.logger("runs/a", to=["tensorboard"])
        log(step, loss=loss, rate=scheduler.get_last_lr()[0])
        ```
    """

    def __init__(
        self,
        job: Job,
        pace: Pace,
        number: int,
        claim: Callable[[Path], Hashable],
        folder: Any,
        to: Any,
        config: Any,
    ) -> None:
        if "://" in os.fspath(folder):
            raise InvalidArgumentError(
                f"run.logger takes a folder on a disk, not the URL {redact(os.fspath(folder))}",
                hint="log to a local folder, and add a tracker with `to=`",
            )
        self._job, self._pace, self._folder = job, pace, Path(folder).expanduser().absolute()
        self._trackers, self._config = trackers.choose(to), Config(config)
        self._stats, self._progress, self._deferred = StepStats(job, pace, number), ProgressLine(), Deferred()
        self._step: int | None = None  # the last that was logged
        self._started = self._closed = False
        self._file: MetricsFile | None = None
        mine = secrets.randbits(63), None if job.rank else self._open(claim)
        self._run, failure = job.fold(mine, lambda each: each[0], "run.logger")
        if failure is not None:
            raise failure

    def _open(self, claim: Callable[[Path], Hashable]) -> Error | None:
        """Open the files on rank 0. An error is returned, for all ranks to raise."""
        try:
            self._file = file = MetricsFile.of(self._folder, claim)
            if self._config.values:
                file.config = write_config(self._folder, self._config.values, file.config)
        except Error as error:
            return UnavailableError(error.message, hint=error.hint)
        except OSError as error:
            self.close()
            message = f"run.logger cannot write to {self._folder} ({error.strerror})"
            return UnavailableError(message, hint="name a folder that rank 0 can make and write to")
        return None

    def __call__(self, step: int, /, *named: Mapping[str, Any], **values: Any) -> None:
        """Log numbers, texts and tensors of one element, sharded ones too. The host waits for no GPU.

        All ranks call this. Calls for one step merge. A dict serves for names such as `train/loss`.
        """
        if self._closed:
            raise InvalidArgumentError(
                "this logger is closed", hint="log before `close()`, and before its Run ends"
            )
        try:
            self._step = step = operator.index(step)
        except TypeError:
            message = f"a step must be a whole number, not {step!r}"
            raise InvalidArgumentError(message, hint="call `log(step, loss=loss)`") from None
        for mapping in named:
            if not isinstance(mapping, Mapping):
                raise InvalidArgumentError(
                    f"each value needs a name, but a {type(mapping).__name__} has none",
                    hint="call `log(step, loss=loss)`, or pass a dict",
                )
            values = {**{str(name): value for name, value in mapping.items()}, **values}
        if "step" in values:
            raise InvalidArgumentError("a value cannot be named step", hint="call `log(step, loss=loss)`")
        plain = {name: _one_value(name, value) for name, value in values.items() if value is not None}
        added = {name: value for name, value in self._stats.since_last().items() if name not in plain}
        if self._file is None:
            return
        late = [name for name, value in plain.items() if isinstance(value, torch.Tensor)]
        write = functools.partial(self._write, step, plain, added, late, self._pace.fraction())
        if late:
            self._deferred.check(torch.stack([plain[name].to(self._job.device) for name in late]), write)
        else:
            self._deferred.then(functools.partial(write, []))

    def _write(
        self, step: int, values: Values, added: Values, late: list[str], fraction: float | None, found: Any
    ) -> None:
        values.update(zip(late, found, strict=True))
        self._on_file(lambda file: file.drop_repeated(step, values))
        self._on_file(lambda file: file.write(step, values, added))
        self._progress.show(step, both := values | added, fraction)
        if not self._started:
            self._on_trackers(lambda tracker: tracker.start(self._folder, self._config, f"{self._run:016x}"))
            self._started = True
        file = self._file
        if file and (purge := file.purge) and any(each.name == "tensorboard" for each in self._trackers):
            file.purge = None
            self._on_trackers(lambda tracker: tracker.purge(purge))
        self._on_trackers(lambda tracker: tracker.write(step, both))

    def _on_file(self, action: Callable[[MetricsFile], T]) -> T | None:
        """`action` on the file, on rank 0. A full disk only warns: the lines are kept until there is room."""
        try:
            return None if self._file is None else action(self._file)
        except OSError as error:
            later = "they are lost" if self._closed else "they are kept for the next call"
            warn_here(
                f"metrics could not be written to {self._folder} ({error.strerror}); {later}", UserWarning
            )
            return None

    def _on_trackers(self, action: Callable[[trackers.Tracker], object]) -> None:
        """`action` on each tracker. One that fails is dropped with a warning, and the job goes on."""
        for tracker in list(self._trackers):
            try:
                action(tracker)
            except Exception as error:
                self._trackers.remove(tracker)
                name, why = map(self._config.redact, (tracker.name, f"{type(error).__name__}: {error}"))
                warn_here(
                    f"the tracker {name} failed, and gets no more values ({why}). "
                    f"They still go to {self._folder / 'metrics.jsonl'}",
                    UserWarning,
                )

    def flush(self) -> None:
        """Wait until all values so far are written."""
        self._deferred.settle()
        if self._started:
            self._on_trackers(lambda tracker: tracker.flush())

    def close(self) -> None:
        """Write what is left, and end the trackers' runs. The end of the Run does so too."""
        self._deferred.settle()
        if self._started:
            self._on_trackers(lambda tracker: tracker.close())
        self._closed = True
        self._on_file(lambda file: file.close())
        self._progress.close()
        self._file, self._started = None, False

    def state_dict(self) -> dict[str, Any]:
        """The last step, and the number by which trackers know this run. All values so far are written."""
        self.flush()
        return {"step": self._step, "run": self._run}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._deferred.settle()
        if self._started and self._run != state["run"]:  # they begin again, with the saved run
            self._on_trackers(lambda tracker: tracker.close())
            self._started = False
        self._step, self._run = state["step"], int(state["run"])

    def clear_line(self) -> None:
        """Take the progress line off the terminal, until the next call."""
        self._progress.clear()


def marks(loggers: Sequence[Logger]) -> dict[int, Position | None]:
    """For a checkpoint, how far each file has got. Only rank 0 knows, so it is no part of the state."""
    for each in loggers:
        each._deferred.settle()
    return {each._run: each._on_file(MetricsFile.position) for each in loggers}


def note_resume(loggers: Sequence[Logger], saved: Mapping[int, Position | None] | None) -> None:
    """Have loggers drop what was logged beyond the checkpoint. None stands for no checkpoint."""
    for each in loggers:
        if saved is None:
            each._on_file(MetricsFile.restart)
        else:
            position = saved.get(each._run)
            each._on_file(functools.partial(MetricsFile.resume, position=position, step=each._step))


def _one_value(name: str, value: Any) -> Any:
    """A number or a text; for a value on a GPU, a tensor that nothing will change."""
    if type(value) in (float, int, str):
        return value
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        whole = value.full_tensor() if hasattr(value, "full_tensor") else redistribute.whole(value)
        waits = whole.device.type != "cpu" and type(whole) in (torch.Tensor, torch.nn.Parameter)
        return whole.detach().reshape(()).double() if waits else whole.item()
    if isinstance(value, np.ndarray | np.generic) and value.size == 1 and value.dtype.kind in "biufU":
        return _one_value(name, value.item())
    if isinstance(value, numbers.Real):
        return float(value)
    shape = f" {list(value.shape)} of {value.dtype}" if isinstance(value, torch.Tensor | np.ndarray) else ""
    raise InvalidArgumentError(
        "log takes real numbers, texts and tensors of one element, "
        f"but {name} is a {type(value).__name__}{shape}",
        hint="reduce it, as with `.mean()`; spread a dict with `**`; make a text with `str`",
    )
