"""The script reads rank 0's clocks, so a deadline ends its loop on all ranks at the same step."""

import functools
import time
import uuid
from typing import Any

from onemesh.tools.sandbox.interception import Call
from onemesh.tools.spread.once import callers
from onemesh.tools.spread.once.callers import Scope
from onemesh.tools.spread.once.rank_zero import Convert, rank_zero, same
from onemesh.tools.spread.once.signals import signals

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
# With so many arguments, these read no clock.
_DATES = {"localtime": 1, "gmtime": 1, "ctime": 1, "asctime": 1, "strftime": 2}


def install() -> None:
    callers.intercept(
        {
            tuple(f"time:{name}{unit}()" for name in _CLOCKS for unit in ("", "_ns")): _read,
            **{f"time:{name}()": functools.partial(_date, count) for name, count in _DATES.items()},
            ("datetime:datetime.now(cls, tz)", "datetime:datetime.utcnow(cls, tz)"): _now,
            "uuid:uuid1()": lambda call: _read(call, str, uuid.UUID),
        }
    )


def _read(call: Call, pack: Convert = same, unpack: Convert = same) -> Any:
    """Rank 0 unpacks too, so that it has just what the others have."""
    if callers.is_internal() or callers.scope() is not Scope.SCRIPT:
        return call.run()

    def act() -> Any:
        signals.deliver()
        return pack(call.run())

    return unpack(rank_zero.read(call.name, act, alone=act))


def _date(count: int, call: Call) -> Any:
    if len(call.args) >= count and call.args[-1] is not None:
        return call.run()
    if call.name.endswith(("localtime", "gmtime")):
        return _read(call, lambda found: found.__reduce__()[1], lambda parts: time.struct_time(*parts))
    return _read(call)


def _now(call: Call) -> Any:
    """The fields are sent, and no timestamp, since machines may be in different time zones."""
    kind, zone = call.get("cls"), call.get("tz")
    return _read(call, lambda at: (*at.timetuple()[:6], at.microsecond), lambda at: kind(*at, zone))
