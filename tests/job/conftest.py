"""Most jobs here spend their time waiting for a timeout. These fixtures let the waits of a module overlap."""

import contextlib
import time

import pytest


@pytest.fixture(scope="module")
def started(request, tmp_path_factory):
    """The jobs of each chosen test that has a parameter `case`. A case starts when the one before is idle."""
    with contextlib.ExitStack() as stack:
        found = {}
        for item in request.session.items:
            if getattr(item, "module", None) is request.module and "started" in item.fixturenames:
                case, folder = item.callspec.params["case"], tmp_path_factory.mktemp("case")
                found[item.nodeid] = [stack.enter_context(job) for job in case.start(folder)]
                await_idle(found[item.nodeid])
        yield found


def await_idle(jobs):
    looks, deadline = 0, time.monotonic() + 60
    while looks < 3 and time.monotonic() < deadline:
        time.sleep(0.03)
        looks = 0 if any(job.is_busy() for job in jobs) else looks + 1


@pytest.fixture
def ended(request, case, started):
    """The jobs of this test's case, at their end."""
    return [job.wait() for job in started[request.node.nodeid]]


@pytest.fixture
def job(ended):
    """The one job of this test's case, which has ended and left no process."""
    [job] = ended
    assert job.processes() == []
    return job
