"""How near `onemesh fit` comes to the step times that others have published."""

import dataclasses
import statistics
from pathlib import Path

import harness

from onemesh.job.launcher import Script
from onemesh.tools.fit import gpus
from onemesh.tools.fit.answer import Question
from onemesh.tools.fit.attempts import fit

JOBS = Path(__file__).with_name("fit_jobs")
MOST_PASSES = 3  # in a step; more would change only the optimizer's small share of it
H100, A100 = gpus.named("h100"), gpus.named("a100")
GPUS = {"H100": H100, "A100": A100, "A100 40GB": gpus.named("a100-40gb")}
GPUS["H100 96GB"] = dataclasses.replace(
    H100, capacity=95 * gpus.GIB, sheet=dataclasses.replace(H100.sheet, memory=2.4e12)
)
# The model, the GPUs, the tokens in a row, a GPU's rows in a pass, the passes in a step, what is recomputed,
# and the published tokens per second and GPU. docs/benchmarks.md gives the sources.
SEEN = [
    ("Llama3 8B", 8, "H100 96GB", 8192, 2, 1, "some", 5762),
    ("Llama3 8B", 128, "H100 96GB", 8192, 2, 1, "some", 5605),
    ("MPT 1B", 8, "H100", 2048, 14, 1, "none", 45455),
    ("MPT 1B", 8, "A100", 2048, 14, 4, "none", 20513),
    ("MPT 7B", 8, "H100", 2048, 6, 1, "none", 10643),
    ("MPT 7B", 8, "A100", 2048, 6, 2, "none", 4641),
    ("MPT 13B", 8, "H100", 2048, 2, 1, "none", 4792),
    ("MPT 13B", 8, "A100", 2048, 2, 3, "none", 2262),
    ("MPT 30B", 8, "H100", 2048, 3, 21, "all", 2002),
    ("MPT 30B", 8, "A100", 2048, 3, 21, "all", 916),
    ("MPT 7B", 8, "H100", 65536, 1, 2, "all", 1956),
    ("MPT 7B", 8, "A100", 65536, 1, 2, "all", 1013),
]
# No constant of the fit may be chosen by these.
HELD_OUT = [
    ("Llama3 8B", 64, "A100", 8192, 1, 1, "some", 2973),
    ("Llama3 70B", 64, "A100", 8192, 1, 1, "all", 331),
    ("Llama2 13B", 64, "A100", 4096, 2, 1, "none", 2162),
    ("Llama2 13B", 64, "A100", 4096, 2, 1, "some", 1904),
    ("Llama2 7B hybrid", 128, "A100", 4096, 2, 1, "none", 3760),
    ("Llama2 13B hybrid", 128, "A100", 4096, 1, 1, "none", 1700),
    ("MPT 125M", 8, "A100", 2048, 32, 2, "none", 141737),
    ("MPT 760M", 8, "H100", 512, 96, 2, "none", 83749),
    ("MPT 3B", 8, "H100", 4096, 5, 6, "none", 20964),
    ("MPT 13B", 64, "H100", 2048, 2, 1, "none", 4800),
    ("MPT 7B", 128, "A100 40GB", 2048, 18, 1, "all", 3623),
]


def predict(model, ranks, gpu, length, rows, passes, recomputed):
    """The answer, and a GPU's tokens in a step."""
    (family, size, *hybrid), passes = model.split(), min(passes, MOST_PASSES)
    if family == "MPT":
        name, args = "mpt_fsdp.py", [size, length, rows, passes, recomputed]
    else:
        name, args = "llama_fsdp.py", ["--model", f"{family} {size}", "--length", length, "--rows", rows]
        args += ["--recomputed", recomputed, *["--hybrid"] * len(hybrid)]
    answer = fit(Script(str(JOBS / name), list(map(str, args))), Question(ranks, GPUS[gpu], goes_on=False))
    return answer, length * rows * passes


def measure():
    results = []
    for title, runs in (("", SEEN), ("Held out: ", HELD_OUT)):
        found = []
        for *run, published in runs:
            answer, tokens = predict(*run)
            name = "{}{}, {} x {}, {} tokens x {} rows, {}".format(title, *run[:5], f"{run[6]} recomputed")
            found.append(
                harness.Result(name, "published", [answer.timing.step_seconds], [tokens / published])
            )
        errors = [100 * abs(result.ratio - 1) for result in found]
        results += found
        for name, error, limit in (("median", statistics.median(errors), 10), ("worst", max(errors), 25)):
            results.append(harness.Result(f"**{title}{name} error**", "limit", [error], [limit], 1, "%"))
    return results


if __name__ == "__main__":
    harness.main(measure)
