"""What to do about each fault, in the terms of the script's own framework. Each judge adds its own."""

from onemesh.tools.check.plain.trace import Trace

OR_SPREAD = "Or write the script for one device, and start it with `onemesh spread`"
CURES: dict[str, dict[str, str]] = {}  # by cause, and by framework or for any


def framework(trace: Trace) -> str:
    """The outermost framework that the script uses; empty for plain DDP."""
    sharded = any(facts["sharded"] for step in trace.steps[:1] for facts in step.parameters)
    known = (name for name in ("trainer", "lightning", "fabric", "accelerate") if name in trace.seen)
    return next(known, "fsdp" if sharded else "")


def cure(cause: str, trace: Trace) -> str:
    return CURES[cause].get(framework(trace)) or CURES[cause][""]
