"""Let a script see, on all ranks at the same step, that the job was asked to end."""

import os
import signal
import threading
from types import FrameType

import torch

from onemesh.job.comm.group import Job

_listener = 0  # the process that installed the handler
_asked = False


def should_stop(job: Job) -> bool:
    """Whether any rank has received SIGTERM. All ranks must call it, and all get the same answer.

    From the first call on, SIGTERM no longer ends this process: the script is to save, and end by itself.
    """
    _listen()
    return bool(job.sum(torch.tensor([int(_asked)], device="cpu"), "should_stop"))


def guard_worker() -> None:
    """Let only its parent end this loader worker by SIGTERM.

    A scheduler sends it to every process of a job, and a rank whose worker has died cannot finish its step.
    """

    def obey_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=obey_parent, name="onemesh-guard", daemon=True).start()


def _listen() -> None:
    """Install the SIGTERM handler, once. It also calls one that the script had installed."""
    global _listener, _asked
    if _listener == os.getpid() or threading.current_thread() is not threading.main_thread():
        return
    _listener, _asked = os.getpid(), False
    earlier = signal.getsignal(signal.SIGTERM)

    def note(number: int, frame: FrameType | None) -> None:
        global _asked
        _asked = True
        if callable(earlier):
            earlier(number, frame)
        elif os.getpid() != _listener:  # a forked helper, which its parent must be able to end
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    signal.signal(signal.SIGTERM, note)
