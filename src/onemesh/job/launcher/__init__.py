"""Start ranks, watch them, and give one report when they fail. Importing this imports no torch."""

from onemesh.job.launcher.function import launch
from onemesh.job.launcher.script import Script
from onemesh.job.launcher.start import Outcome, run_job

__all__ = ["Outcome", "Script", "launch", "run_job"]
