"""Examine the installation and the machine. This process never imports torch, which may be what is broken."""

import os

from onemesh.tools.doctor import host, install
from onemesh.tools.doctor.results import Result


def examine() -> list[Result]:
    """All results, good and bad, in the order in which they are shown."""
    facts = install.gather()
    return [
        *install.packages(),
        *install.assess(facts, os.environ),
        *host.variables(os.environ),
        host.shared_memory(),
        host.open_files(),
        *install.all_reduce(facts),
    ]
