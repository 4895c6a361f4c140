import subprocess
import sys

import pytest

SCRIPT = """
import gc, sys, threading
from onemesh.world.activity import Activity

look = getattr(Activity(), sys.argv[1])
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


@pytest.mark.parametrize("look", ["frame", "handled"])
def test_a_look_at_the_main_thread_cannot_deadlock_with_the_collector(look):
    done = subprocess.run([sys.executable, "-c", SCRIPT, look], capture_output=True, text=True, timeout=20)
    assert (done.returncode, done.stderr) == (0, "")
