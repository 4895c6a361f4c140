"""Gives a Python process that a script starts the script's sandbox and, once it imports torch, its GPUs.

Python runs this file at start-up, because the tools put its folder on PYTHONPATH.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _join() -> None:
    from onemesh._util.import_hook import when_imported
    from onemesh.tools import sandbox

    sandbox.join()
    when_imported("torch", lambda _: importlib.import_module("onemesh.tools.rehearsal.in_process").join())


def _run_the_hidden_one() -> None:
    """This file hides the installation's own sitecustomize, if there is one."""
    here = os.path.dirname(__file__)
    spec = importlib.machinery.PathFinder.find_spec(
        "sitecustomize", [path for path in sys.path if path != here]
    )
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    _run_the_hidden_one()
    if importlib.util.find_spec("onemesh") is not None:
        _join()
