"""Start ranks, watch them, and give one report when they fail."""

from onemesh.launcher.function import launch

__all__ = ["launch"]
