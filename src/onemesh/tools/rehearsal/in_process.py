"""Virtual GPUs for this process, and for each Python process that it starts."""

import atexit
import contextlib
import json
import multiprocessing.process
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from onemesh.errors import Error, InvalidArgumentError
from onemesh.tools.limits import MAX_GPUS
from onemesh.tools.rehearsal.crashes import from_traceback
from onemesh.tools.rehearsal.events import EventLog
from onemesh.tools.sandbox import python_path

_VARIABLE = "ONEMESH_REHEARSAL"
_CACHING_MODULES = ("transformers.utils.import_utils", "accelerate.utils.imports")


def check_count(gpus: int) -> None:
    """Refuse a number of GPUs that no machine has."""
    if isinstance(gpus, bool) or not isinstance(gpus, int) or not 1 <= gpus <= MAX_GPUS:
        raise InvalidArgumentError(
            f"expected a whole number of virtual GPUs from 1 to {MAX_GPUS}, but got {gpus!r}",
            hint="give the number of GPUs of one machine, such as 2 or 8",
        )


@contextlib.contextmanager
def session(gpus: int, events: EventLog, *, inherited: bool = False) -> Iterator[None]:
    """Switch on `gpus` virtual GPUs, whose events go to `events`. Child processes find them by the variables.

    With `inherited`, this is such a child, and the variables are set already.
    """
    from onemesh._torch.patches import Patches
    from onemesh.tools.rehearsal.lockstep import Lockstep
    from onemesh.tools.virtual_gpu.switch import switched_on

    lockstep = Lockstep(events)

    def on_event(event: dict[str, Any]) -> None:
        if event["event"] == "collective":
            lockstep.admit(event["call"])
        elif event["event"] == "group":
            lockstep.group_made(event["group"], event["store"], event["default"])
        else:
            events.write(event)

    def run_process(original: Any, process: Any) -> None:
        """`multiprocessing` prints a child's exception itself, so `sys.excepthook` never sees it."""
        with recording_crashes(events):
            original(process)

    def thread_died(original: Any, death: Any) -> None:
        """An exception that ends a thread changes no exit status, so it is recorded here."""
        _record_thread(events, death.exc_value)
        original(death)

    with Patches() as patches:
        patches.callback(lockstep.close)
        if not inherited:
            patches.put(os.environ, "CUDA_VISIBLE_DEVICES", None)  # it names real GPUs
            patches.put(os.environ, _VARIABLE, json.dumps({"gpus": gpus, "folder": events.folder}))
            # On a GPU, from_pretrained would fetch compiled CUDA kernels in place of a model's own layers.
            patches.put(os.environ, "USE_HUB_KERNELS", os.environ.get("USE_HUB_KERNELS", "NO"))
            patches.put(os.environ, "PYTHONPATH", python_path())
        patches.wrap(multiprocessing.process.BaseProcess, "run", run_process)
        patches.wrap(threading, "excepthook", thread_died)
        forget_cached_answers()
        patches.callback(forget_cached_answers)
        with switched_on(gpus, on_event):
            yield


def forget_cached_answers() -> None:
    """Hugging Face's libraries ask once whether there is a GPU, and remember it."""
    for module in filter(None, map(sys.modules.get, _CACHING_MODULES)):
        for name, function in list(vars(module).items()):
            if re.search("cuda|gpu|bf16|fp16|tf32", name) and hasattr(function, "cache_clear"):
                function.cache_clear()


@contextlib.contextmanager
def recording_crashes(events: EventLog) -> Iterator[None]:
    """Write down an exception that passes. A fault that the script catches is no finding."""
    try:
        yield
    except Exception as error:
        _record(events, error)
        raise


def _record(events: EventLog, error: BaseException) -> None:
    events.write({"event": "crash", "text": "".join(traceback.format_exception(error))})


def _record_thread(events: EventLog, error: BaseException | None) -> None:
    """A device fault that ends a thread is a finding. Another error is a note: the script may expect it."""
    if not isinstance(error, Exception):
        return
    if any(isinstance(link, Error) for link in (error, error.__cause__, error.__context__)):
        _record(events, error)
    else:
        found = from_traceback("".join(traceback.format_exception(error)))
        message = f"a thread died of {found.message}"
        events.write({"event": "note", "kind": "thread", "message": message, "where": found.where})


def join() -> None:
    """Take part, until this process ends, in the rehearsal of the process that started it."""
    if _VARIABLE not in os.environ:
        return
    settings = json.loads(os.environ[_VARIABLE])
    events, stack, hook = EventLog(settings["folder"]), contextlib.ExitStack(), sys.excepthook

    def record_and_print(kind: Any, error: BaseException, trace: Any) -> None:
        if isinstance(error, Exception):
            _record(events, error)
        hook(kind, error, trace)

    sys.excepthook = record_and_print
    stack.enter_context(session(settings["gpus"], events, inherited=True))
    atexit.register(stack.close)
