"""The script reads rank 0's clocks."""

import datetime
import functools
import time
import uuid
from typing import Any

from onemesh._torch.patches import Patches
from onemesh.tools.sandbox.interception import Call, Handler, intercept_method
from onemesh.tools.spread.once import callers, signals
from onemesh.tools.spread.once.callers import Scope
from onemesh.tools.spread.once.lead import Lead

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
# With so many arguments, these read no clock.
_DATES = {"localtime": 1, "gmtime": 1, "ctime": 1, "asctime": 1, "strftime": 2}


def install(lead: Lead, undo: Patches) -> None:
    def read(call: Call, pack: Any = None, unpack: Any = None) -> Any:
        if callers.is_inner() or callers.scope() is not Scope.SCRIPT:
            return call.run()

        def act() -> Any:
            signals.deliver()
            return pack(call.run()) if pack else call.run()

        value = lead.read(call.name, act, act)
        return unpack(value) if unpack else value

    def date(given: int, call: Call) -> Any:
        if len(call.args) >= given and call.args[-1] is not None:
            return call.run()
        if call.name.endswith(("localtime", "gmtime")):
            return read(call, lambda found: found.__reduce__()[1], lambda parts: time.struct_time(*parts))
        return read(call)

    def now(call: Call) -> Any:
        """The fields travel, since machines may be in different time zones."""
        kind, zone = call.get("cls"), call.get("tz")
        return read(call, lambda at: (*at.timetuple()[:6], at.microsecond), lambda at: kind(*at, zone))

    handlers: dict[str, Handler] = {f"time:{name}{unit}()": read for name in _CLOCKS for unit in ("", "_ns")}
    handlers["uuid:uuid1()"] = lambda call: read(call, str, uuid.UUID)
    callers.intercept(handlers | {f"time:{name}()": functools.partial(date, n) for name, n in _DATES.items()})
    for name in ("now", "utcnow"):
        intercept_method(datetime.datetime, f"datetime:datetime.{name}(cls, tz)", callers.unless_own(now))
