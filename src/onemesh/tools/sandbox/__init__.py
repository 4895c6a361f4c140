"""Run a script so that it finds what it wrote, while the user's files, buckets and trackers stay the same.

`interception.py` lists the Python functions that reach files, and knows no policy. `files.py` and
`buckets.py` send calls to a copy-on-write view, and `landlock.py` has the kernel stop all that passes them.
Importing this imports no torch.
"""

from onemesh.tools.sandbox.process import current, join, python_path

__all__ = ["current", "join", "python_path"]
