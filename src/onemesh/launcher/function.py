"""Run a function on several ranks, from Python."""

import contextlib
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from onemesh.errors import RankError

T = TypeVar("T")


def launch(fn: Callable[..., T], n: int, *args: Any) -> list[T]:
    """Call `fn(*args)` on `n` ranks and return their results, in rank order."""
    import torch.distributed as dist

    with tempfile.TemporaryDirectory() as folder:
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        port = listener.getsockname()[1]
        sys.stdout.flush()
        sys.stderr.flush()
        pids = {}
        for rank in range(n):
            pid = os.fork()
            if pid == 0:
                status = 1
                try:
                    listener.close()
                    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(n))
                    os.environ.update(LOCAL_WORLD_SIZE=str(n), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
                    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", GLOO_SOCKET_IFNAME="lo")
                    Path(folder, str(rank)).write_bytes(cloudpickle.dumps(fn(*args)))
                    status = 0
                except BaseException:
                    Path(folder, f"error-{time.time_ns()}").write_text(
                        f"rank {rank}: {traceback.format_exc()}"
                    )
                finally:
                    sys.stdout.flush()
                    sys.stderr.flush()
                    os._exit(status)
            pids[pid] = rank
        store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        try:
            while pids:
                time.sleep(0.01)
                for pid in list(pids):
                    done, status = os.waitpid(pid, os.WNOHANG)
                    if done:
                        rank = pids.pop(pid)
                        if status:
                            errors = sorted(Path(folder).glob("error-*"))
                            raise RankError(
                                errors[0].read_text() if errors else f"rank {rank} died: {status}"
                            )
        finally:
            for pid in pids:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
            del store
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(n)]
