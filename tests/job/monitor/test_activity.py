import subprocess
import sys

import pytest

SCRIPT = """
import gc, sys, threading
from onemesh.job.monitor import stacks

look = getattr(stacks, sys.argv[1])
for count in range(1, 30):  # one of these lets the collection fall into the look
    gc.collect()
    cycle = [threading.local()]  # to free one takes the lock on the list of threads
    cycle.append(cycle)
    del cycle
    gc.set_threshold(count)
    look()
    gc.set_threshold(700)
assert gc.isenabled()
gc.disable()
look()
assert not gc.isenabled()
"""

# A finalizer that runs in the watch lets the main thread leave its frames, and build others in their place.
CHANGING_STACK = """
import gc, threading, time
from onemesh.job.monitor import heartbeat as watch
from onemesh.job.environment import identity

class Slow:
    def __del__(self):
        if threading.current_thread() is not threading.main_thread():
            finalized.append(time.sleep(0.003))

def narrow(depth):
    if depth:
        return narrow(depth - 1)
    gc.collect(0)
    cycle = Slow()
    cycle.itself = cycle
    del cycle
    time.sleep(0.001)

def wide(depth):
    a = b = c = d = e = f = g = h = i = j = k = l = m = depth
    wide(depth - 1) if depth else time.sleep(0.003)
    assert a == b == c == d == e == f == g == h == i == j == k == l == m == depth

finalized, watch.TICK = [], 0.001
watch.Heartbeat(identity(), lambda status: None)
gc.set_threshold(30)
while len(finalized) < 100 and threading.active_count() > 1:
    narrow(60)
    wide(20)
"""


def test_the_watch_survives_a_collection_while_the_stack_changes():
    done = subprocess.run([sys.executable, "-c", CHANGING_STACK], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("look", ["positions", "handled"])
def test_a_look_at_the_main_thread_cannot_deadlock_with_the_collector(look):
    done = subprocess.run([sys.executable, "-c", SCRIPT, look], capture_output=True, text=True, timeout=20)
    assert (done.returncode, done.stderr) == (0, "")
