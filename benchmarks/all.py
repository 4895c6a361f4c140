"""`make bench`: run every benchmark, and write the tables and the plot into the manual and the README.

Samples are kept in build/benchmarks. Name some benchmarks to run only those again, and any that the
README's table needs and that have no samples yet; the other tables stay.
"""

import json
import os
import platform
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import harness
import matplotlib.pyplot as plt
import psutil
import torch

HERE = Path(__file__).parent
ROOT, SAMPLES = HERE.parent, HERE.parent / "build/benchmarks"
NAMES = [
    "exactness",
    "steps",
    "overheads",
    "counts",
    "memory",
    "meshes",
    "spread",
    "startup",
    "reports",
    "watching",
    "checkpoints",
    "buckets",
    "many_ranks",
    "ema",
    "shuffling",
    "global_tensors",
    "rehearsal",
    "fit",
    "fit_time",
    "checking",
]
IN_README = ["exactness", "steps", "memory", "reports"]
PEERS = ["DDP", "Accelerate", "Fabric"]
HEADLINES = {
    "101 rows, so a short last batch": "Distance from one device's weights: short last batch",
    "Token mean, ragged labels": "The same: token mean",
    "Dropout": "The same: dropout",
    "BatchNorm": "The same: BatchNorm",
    "In-batch negatives": "The same: in-batch negatives",
    "Balancing loss": "The same: a balancing loss",
    "Step, MLP, 2 ranks": "Step time, small MLP",
    "Step, 10M transformer, 2 ranks": "Step time, 10M transformer",
    "Step, MobileNetV2, 2 ranks": "Step time, MobileNetV2 (BatchNorm is exact under onemesh alone)",
    "Peak memory per rank, 10M transformer, 2 ranks": "Peak memory per rank, 10M transformer",
    "Lines printed for one error on 4 ranks": "Lines printed for one error on 4 ranks",
}


def side_by_side(results, labels):
    """A row per quantity, a column per runtime."""
    lines = [f"| | onemesh | {' | '.join(PEERS)} |", "|---" * (len(PEERS) + 2) + "|"]
    for name, label in labels.items():
        row = [next(r for r in results if (r.name, r.peer) == (name, peer)) for peer in PEERS]
        cells = [harness.amount(row[0].ours, row[0].unit), *(harness.amount(r.theirs, r.unit) for r in row)]
        lines.append(f"| {label} | {' | '.join(cells)} |")
    return "\n".join(lines)


def machine():
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    gpus = (
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
        if torch.cuda.is_available()
        else "no GPU"
    )
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "accelerate", "lightning", "ema-pytorch")
    )
    memory = psutil.virtual_memory().total / 2**30
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores ({models[0]}), {memory:.0f} GiB and {gpus}, "
        f"with Python {platform.python_version()}, {packages}."
    )


def plot(exactness, steps):
    figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4), layout="constrained")
    cases = list(dict.fromkeys(result.name for result in exactness))
    for place, runtime in enumerate(["onemesh", *PEERS]):
        rows = [r for r in exactness if r.peer == PEERS[max(place - 1, 0)]]
        values = [r.theirs[0] if place else r.ours[0] for r in rows]
        left.barh([row + 0.2 * place - 0.3 for row in range(len(cases))], values, 0.2, label=runtime)
    left.set(xscale="log", xlim=(1e-17, 1), title="Distance from one device's weights, 3 ranks")
    left.set_yticks(range(len(cases)), cases)
    left.legend(loc="upper right", fontsize="small", ncols=2)
    timed = [result for result in steps if result.name.startswith("Step,")]
    labels = [f"{result.name.removeprefix('Step, ')}: {result.peer}" for result in timed]
    right.boxplot([r.ratios for r in timed], tick_labels=labels, orientation="horizontal", showfliers=False)
    right.axvline(1, color="gray", linewidth=1)
    right.set(title="Step time, onemesh over the peer")
    for axes in (left, right):
        axes.invert_yaxis()
    figure.savefig(ROOT / "docs/benchmarks.png", dpi=90)


def fill(path, sections):
    """Replace what stands between `<!-- name -->` and `<!-- end -->`."""
    pattern = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.S)

    def section(found):
        return f"{found[1]}\n{sections[found[2]]}\n\n{found[3]}" if found[2] in sections else found[0]

    path.write_text(pattern.sub(section, path.read_text()))


def main():
    unknown = set(sys.argv[1:]) - set(NAMES)
    if unknown:
        sys.exit(f"there is no benchmark {unknown.pop()!r}; there are: {', '.join(NAMES)}")
    SAMPLES.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in NAMES:
        path = SAMPLES / f"{name}.json"
        if name in (sys.argv[1:] or NAMES) or (name in IN_README and not path.exists()):
            print(f"\n{name}", flush=True)
            command = [sys.executable, HERE / f"{name}.py", "--json", path]
            subprocess.run(command, check=True, env={"OMP_NUM_THREADS": "1", **os.environ})
        if path.exists():
            results[name] = [harness.Result(**entry) for entry in json.loads(path.read_text())]
    sections = {name: harness.table(found) for name, found in results.items()}
    sections["exactness"] = side_by_side(results["exactness"], {r.name: r.name for r in results["exactness"]})
    sections["headlines"] = side_by_side([r for found in results.values() for r in found], HEADLINES)
    sections["machine"] = machine()
    fill(ROOT / "docs/benchmarks.md", sections)
    fill(ROOT / "README.md", sections)
    plot(results["exactness"], results["steps"])


if __name__ == "__main__":
    main()
