"""What the random numbers of the batches to come are derived from."""

from typing import Any


class Seeding:
    """The Run's seed, and the counts that tell its batches apart.

    Attributes:
        reseeded: What the script gave `torch.manual_seed`, if that is not the Run's seed.
        counts: How many `splits` were made.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.reseeded: int | None = None
        self.counts = {"splits": 0}

    def count(self, what: str) -> int:
        """The number of one more of `what`."""
        self.counts[what] += 1
        return self.counts[what]

    def reseed(self, seed: int) -> None:
        self.reseeded = None if seed == self.seed else seed

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "reseeded": self.reseeded, "counts": dict(self.counts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed, self.reseeded = state["seed"], state.get("reseeded")
        self.counts.update(state["counts"])
