"""What the random numbers of the batches to come are derived from."""

from typing import Any


class Seeding:
    """The Run's seed, and the counts that tell its batches apart.

    Attributes:
        counts: How many `splits` were made.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.counts = {"splits": 0}

    def count(self, what: str) -> int:
        """The number of one more of `what`."""
        self.counts[what] += 1
        return self.counts[what]

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "counts": dict(self.counts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed = state["seed"]
        self.counts.update(state["counts"])
