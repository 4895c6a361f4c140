import os
import sys
import types

# One thread keeps this process safe to fork ranks from, and keeps the ranks off each other's cores.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
import torch._dynamo  # an optimizer imports it; forked ranks inherit it for free

from onemesh.job.comm import gloo_threads

if "PYTEST_XDIST_WORKER" in os.environ:  # another worker needs the cores, so no rank stays awake
    gloo_threads._POLLING = 0

HERE = os.path.dirname(__file__)
STARTERS = {"launch", "subprocess", "multiprocessing", "fork", "pytester", "Script", "Job"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark `slow` each test whose code, fixtures or helpers start processes."""
    for item in items:
        fixtures = [each.func for some in item._fixtureinfo.name2fixturedefs.values() for each in some]
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if STARTERS & {*item.fixturenames, *names_under([item.function, *fixtures, given])}:
            item.add_marker("slow")


def names_under(things):
    """The names in some functions, and in all that they name in this folder."""
    found, seen = set(), set()
    for thing in things:
        thing = getattr(thing, "__wrapped__", thing) if callable(thing) else thing
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        if isinstance(thing, types.FunctionType) and thing.__code__.co_filename.startswith(HERE):
            codes = [thing.__code__]
            for code in codes:
                codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
            names = {name for code in codes for name in code.co_names}
            named = [thing.__globals__[name] for name in names if name in thing.__globals__]
            modules = [each for each in named if isinstance(each, types.ModuleType) and is_here(each)]
            things += [*named, *(vars(each)[name] for each in modules for name in names & set(vars(each)))]
            found |= names
        elif type(thing) in (dict, list, tuple):
            things += thing.values() if type(thing) is dict else thing
        elif is_here(sys.modules.get((kind := thing if isinstance(thing, type) else type(thing)).__module__)):
            things += vars(kind).values()
    return found


def is_here(module):
    return str(getattr(module, "__file__", "")).startswith(HERE)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        needed = marker.kwargs.get("count", marker.args[0] if marker.args else 1)
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} real GPU(s)")


def pytest_configure():
    """An S3 client that tests/s3.py has not set up finds no credentials, and asks no host for any."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
