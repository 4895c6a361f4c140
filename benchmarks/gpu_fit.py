"""For gpu.py: what `onemesh fit` predicts for the plain eager steps that gpu_steps.py measures."""

import sys
from pathlib import Path

import gpu_steps

from onemesh.job.launcher import Script
from onemesh.tools.fit import gpus
from onemesh.tools.fit.answer import Question, Refusal
from onemesh.tools.fit.attempts import fit


def main(folder, card, *names):
    small = names[-1] == "--small"
    for name in names[: -1 if small else None]:
        script = Script(gpu_steps.__file__, [folder, "fitted", f"{name}:plain", *["--small"] * small])
        answer = fit(script, Question(1, gpus.named(card), goes_on=False))
        if isinstance(answer, Refusal):
            sys.exit(str(answer))
        gpu_steps.keep(Path(folder), f"Step, {name}, eager", "fit", "s", [answer.timing.step_seconds])
        gpu_steps.keep(Path(folder), f"Peak memory, {name}, eager", "fit", "MiB", [answer.allocated / 2**20])


if __name__ == "__main__":
    main(*sys.argv[1:])
