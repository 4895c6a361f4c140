"""What a job runs, and how."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from onemesh.errors import InvalidArgumentError
from onemesh.job.environment import MOST_LOCAL_RANKS, MOST_MACHINES

_MOST_RESTARTS = _MOST_SECONDS = 10**9


@dataclass(frozen=True)
class Work:
    """What each rank does.

    Attributes:
        main: A script's `run`, or a function whose result goes back to the launcher.
        prepare: Called first. If it returns a context manager, `main` runs inside that.
        is_script: A script gets rank 0's standard input, and ends as under an interpreter.
    """

    main: Callable[[], Any]
    prepare: Callable[[], Any] | None = None
    is_script: bool = False


@dataclass(frozen=True)
class Options:
    """The options of a job. Making them checks them.

    Attributes:
        n: The number of ranks on this machine.
        env: More variables for the ranks.
        timeout: Seconds after which a job in which no rank works is ended. By default, that of its `Run`.
        restarts: How often a failed job is started again.
        grace: Seconds that the ranks have to end, after SIGTERM or Ctrl-C.
        nodes: The least and the most machines.
        rendezvous: The host and port at which they meet.
    """

    n: int
    env: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None
    restarts: int = 0
    grace: float = 30
    nodes: tuple[int, int] = (1, 1)
    rendezvous: tuple[str, int] | None = None

    def __post_init__(self) -> None:
        for name, value, least, most in (
            ("the number of ranks", self.n, 1, MOST_LOCAL_RANKS),
            ("restarts", self.restarts, 0, _MOST_RESTARTS),
        ):
            if isinstance(value, bool) or not isinstance(value, int) or value < least:
                raise InvalidArgumentError(
                    f"{name} must be a whole number, {least} or more, but is {value!r:.80}"
                )
            if value > most:
                raise InvalidArgumentError(f"{name} must be at most {most}, but is {value!r:.80}")
        if self.timeout is not None and not 0 < self.timeout <= _MOST_SECONDS:
            raise InvalidArgumentError(
                f"timeout must be a positive number of seconds, at most {_MOST_SECONDS}, "
                f"but is {self.timeout!r}"
            )
        if not self.grace >= 0:
            raise InvalidArgumentError(f"grace must be 0 or more seconds, but is {self.grace!r}")
        least, most = self.nodes
        if not 1 <= least <= most <= MOST_MACHINES:
            raise InvalidArgumentError(
                f"--nodes takes K or MIN:MAX with 1 <= MIN <= MAX <= {MOST_MACHINES}, not {least}:{most}"
            )
        if most > 1 and self.rendezvous is None:
            raise InvalidArgumentError(
                "a job on several machines needs a place to meet",
                hint="give every machine the same `--rendezvous HOST:PORT`, where HOST is one of them",
            )
