"""An exponential moving average of a model's weights."""

from onemesh.ema.average import EMA

__all__ = ["EMA"]
