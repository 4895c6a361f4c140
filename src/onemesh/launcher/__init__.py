"""Start ranks, watch them, and give one report when they fail. Importing this imports no torch."""

from onemesh.launcher.function import launch
from onemesh.launcher.job import Outcome, run_job
from onemesh.launcher.script import Script

__all__ = ["Outcome", "Script", "launch", "run_job"]
