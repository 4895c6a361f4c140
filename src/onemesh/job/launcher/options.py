"""How a job is to be run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from onemesh.errors import InvalidArgumentError
from onemesh.job.environment import MOST_LOCAL_RANKS, MOST_MACHINES

_MOST_RESTARTS = _MOST_SECONDS = 10**9


@dataclass(frozen=True)
class Options:
    """See `run_job`, which takes the same."""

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
        if not 1 <= self.nodes[0] <= self.nodes[1] <= MOST_MACHINES:
            raise InvalidArgumentError(
                "--nodes takes K or MIN:MAX with 1 <= MIN <= MAX <= {}, not {}:{}".format(
                    MOST_MACHINES, *self.nodes
                )
            )
        if self.nodes[1] > 1 and self.rendezvous is None:
            raise InvalidArgumentError(
                "a job on several machines needs a place to meet",
                hint="give every machine the same `--rendezvous HOST:PORT`, where HOST is one of them",
            )
