"""`python benchmarks/gpu.py FILE`: the tests and benchmarks that need a GPU, in 8 minutes and one report.

It needs torch, pytest and transformers, and neither a network nor an installed onemesh. A part that fails or
runs out of time is reported, and the others go on. `--virtual` runs it at a small size, without a GPU.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness

ROOT = Path(__file__).resolve().parents[1]
TESTS, EAGER, COMPILED = 190, 90, 170  # seconds
TIMING = 30  # of those, what is left for timing once the parts that are not warm yet have been ended
MODELS = ("GPT-2", "BERT", "ResNet-50")


def run_all(commands, seconds, folder, warm_by=None):
    """Run `commands` side by side. For each: its exit status, or None if time ran out, and its output.

    One that has not printed `warm` after `warm_by` seconds is ended, since the others wait for it.
    """
    start, started, found = time.monotonic(), {}, {}
    for name, command in commands.items():
        with open(folder / f"{name}.log", "w") as log:
            options = {"cwd": ROOT, "stdout": log, "stderr": log, "start_new_session": True}
            started[name] = subprocess.Popen([sys.executable, *map(str, command)], **options)
    while len(found) < len(started):
        time.sleep(0.1)
        for name in started.keys() - found.keys():
            code, output = started[name].poll(), (folder / f"{name}.log").read_text(errors="replace")
            limit = seconds if warm_by is None or "warm" in output.splitlines() else warm_by
            if code is not None or time.monotonic() - start > limit:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(started[name].pid, signal.SIGKILL)
                started[name].wait()
                found[name] = code, output
    return {name: found[name] for name in commands}


def tests(virtual):
    """Without a GPU they are skipped. Their twins on virtual GPUs are part of `make test`."""
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
    command = [ROOT / "benchmarks/gpu_tests.py", "-p", "onemesh.pytest_plugin", "-m", "gpu", "-v"]
    if importlib.util.find_spec("xdist") and not virtual:
        command += ["-n", min(len(os.sched_getaffinity(0)), 8), "--dist", "loadfile"]
    return {"tests": [*command, "--tb=short", "--continue-on-collection-errors", *files]}


def benchmarks(way, virtual, folder):
    parts = [f"{model}:{runtime}" for model in MODELS for runtime in ("onemesh", "plain")]
    parts += ["dropout:both"] * (way == "eager")
    command = [ROOT / "benchmarks/gpu_steps.py", folder, way]
    if virtual:  # in one process, which is all that a small machine has time for
        return {way: [*command, *parts, "--small"]}
    return {f"{part.replace(':', ', ')}, {way}": [*command, part] for part in parts}


def predictions(virtual, folder):
    """They run beside the tests, so that they slow no step that is timed."""
    lines = (folder / "machine.log").read_text(errors="replace").splitlines()
    card = next((line.partition(" on ")[2] for line in lines if line.startswith("torch ")), "")
    given = ["h100", MODELS[0], "--small"] if virtual else [card, *MODELS]
    return {"fit": [ROOT / "benchmarks/gpu_fit.py", folder, *given]}


def results(folder, virtual):
    samples, found = {}, []
    for path in sorted(folder.glob("*.json")):
        name, runtime, unit, values = json.loads(path.read_text())
        samples.setdefault((name, unit), {})[runtime] = values
    for (name, unit), sides in samples.items():
        if {"fit", "plain"} <= sides.keys():
            measured = [statistics.median(sides["plain"])]
            found.append(harness.Result(f"{name}, by `fit`", "measured", sides["fit"], measured, None, unit))
        if {"onemesh", "plain"} <= sides.keys():
            target = None if virtual else 1.1 if name.startswith("Dropout") else 1.03
            found.append(
                harness.Result(name, "plain PyTorch", sides["onemesh"], sides["plain"], target, unit)
            )
    return found


def report(parts, folder, virtual):
    title = "# Without a GPU, so the figures mean nothing" if virtual else "# On a GPU"
    lines = [title, "", harness.table(results(folder, virtual))]
    for name, (code, output) in parts.items():
        verdict = (
            "passed" if code == 0 else "ran out of time" if code is None else f"failed with status {code}"
        )
        tail = output.splitlines()[-3 if code == 0 else -500 :]
        lines += ["", f"## {name}: {verdict}", "", *(f"    {line}" for line in tail)]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--virtual", action="store_true")
    arguments = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
    )
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    virtual, parts = arguments.virtual, {}
    card = "'no GPU'" if virtual else "torch.cuda.get_device_name()"
    about = f"import torch, onemesh.cli, onemesh.run; print('torch', torch.__version__, 'on', {card})"
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # What is quick and sure comes first. The report is whole after each stage, should the machine go.
        for commands, *limits in (
            (lambda: {"machine": ["-c", about]}, 30, None),
            (lambda: benchmarks("eager", virtual, folder), EAGER, EAGER - TIMING),
            (lambda: tests(virtual) | predictions(virtual, folder), TESTS, None),
            (lambda: benchmarks("compiled", virtual, folder), COMPILED, COMPILED - TIMING),
        ):
            seconds, warm_by = (600, None) if virtual else limits
            parts |= run_all(commands(), seconds, folder, warm_by)
            arguments.report.write_text(text := report(parts, folder, virtual))
    print(text)
    sys.exit(any(code != 0 for code, _ in parts.values()))


if __name__ == "__main__":
    main()
