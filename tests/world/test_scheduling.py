import os
from pathlib import Path

import onemesh as om


def _policies():
    om.ones(2, placement=om.placement("cpu"), sbp=om.sbp.broadcast)
    threads = [int(path.name) for path in Path("/proc/self/task").iterdir() if _serves_gloo(path)]
    return {os.sched_getscheduler(thread) for thread in threads}, os.sched_getscheduler(0)


def _serves_gloo(thread):
    return (thread / "comm").read_text().startswith("gloo_tcp_loop")


def test_only_gloos_socket_threads_are_deferred():
    assert om.launch(_policies, 2) == [({os.SCHED_BATCH}, os.sched_getscheduler(0))] * 2
