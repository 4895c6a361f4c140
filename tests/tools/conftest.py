import hashlib
import os
import pickle
import traceback

import pytest

from onemesh.job.launcher import forking
from onemesh.pytest_plugin import virtual_gpus  # noqa: F401  (for a checkout that is not installed)
from onemesh.tools.sandbox import process
from onemesh.tools.sandbox.sandboxed_job import sandbox

# Commands and ranks are forked from this process. Each would import these again.
forking.load(f"onemesh.cli.{name}" for name in ("check", "doctor", "fit", "inspect", "rehearse", "spread"))
forking.load(["onemesh.job.launcher.agent", "onemesh._torch.elastic", "onemesh.tools.rehearsal.lockstep"])
forking.load(["onemesh.tools.virtual_gpu.switch", "numpy.ctypeslib"])


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def sandboxed():
    """Calls a function in a forked process that has entered a sandbox, and returns its result."""

    def call(function, *args, write=()):
        with sandbox(list(map(str, write))) as box:
            box.begin(box.folder / "changes")
            reader, writer = os.pipe()
            if not (pid := os.fork()):
                try:
                    process.enter(str(box.folder))
                    outcome = function(*args), None
                except BaseException:
                    outcome = None, traceback.format_exc()
                try:
                    with open(writer, "wb") as pipe:
                        pickle.dump(outcome, pipe)
                finally:
                    os._exit(0)
            os.close(writer)
            with open(reader, "rb") as pipe:
                result, error = pickle.load(pipe)
            os.waitpid(pid, 0)
        assert error is None, error
        assert not box.folder.exists()
        return result

    return call


@pytest.fixture
def hashes():
    """For each path under a folder: its mode, time and attributes, and its hash or its link's target."""

    def describe(path):
        found = path.lstat()
        if path.is_symlink():
            return os.readlink(path), found.st_mtime_ns
        content = path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()
        return content, found.st_mode, found.st_mtime_ns, found.st_nlink, found.st_uid, os.listxattr(path)

    return lambda top: {str(path.relative_to(top)): describe(path) for path in (top, *top.rglob("*"))}
