"""Whether Python, torch, its CUDA build, the driver, NCCL and onemesh fit each other."""

import importlib.metadata
import json
import platform
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from onemesh.tools.doctor.results import Result, problem, warning

Facts = dict[str, Any]

_LEAST_TORCH = (2, 11)
_SECONDS = 180
_REINSTALL = "install torch again, with the command that https://pytorch.org gives for this machine"
_IMPORT_CURES = (
    (r"No module named 'torch'", f"install it for this Python: `{sys.executable} -m pip install torch`"),
    (
        r"undefined symbol|version `\w+_[\d.]+' not found",
        "another copy of a library is found first: unset LD_LIBRARY_PATH and LD_PRELOAD, or " + _REINSTALL,
    ),
    (r"cannot open shared object", "a library that torch needs is missing: " + _REINSTALL),
    (
        r"partially initialized|has no attribute|is not a package",
        "a file or folder named torch hides the real one: rename it",
    ),
    (r"SIGILL", "this build needs instructions that the processor lacks: " + _REINSTALL),
)


def gather() -> Facts:
    """What the probe finds out. If it dies, the step that it was in gets the error."""
    with tempfile.NamedTemporaryFile("r") as file:
        command = [sys.executable, "-m", "onemesh.tools.doctor.torch_probe", file.name]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS)
            code, last = done.returncode, done.stderr.strip().rpartition("\n")[2]
            end = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            death = f"Python {end}. {last}".strip() if code else ""
        except subprocess.TimeoutExpired:
            death = f"no answer within {_SECONDS} s"
        facts: Facts = {"step": "build"}
        for line in file:
            facts.update(json.loads(line))
    if death and "all_reduce" not in facts:
        facts.setdefault(f"{facts['step']}_error", death)
    return facts


def packages() -> Iterator[Result]:
    """Python, and onemesh with the packages that it needs."""
    yield Result("Python", f"{platform.python_version()} ({sys.executable})")
    try:
        version, needs = importlib.metadata.version("onemesh"), importlib.metadata.requires("onemesh")
    except importlib.metadata.PackageNotFoundError:
        yield warning(
            "onemesh", "runs from its source, not installed", "`pip install .` brings what it needs"
        )
        return
    unmet = []
    for need in needs or ():
        if (match := re.fullmatch(r"([\w.-]+)>=([\d.]+)", need)) and match[1] != "torch":
            try:
                found = importlib.metadata.version(match[1])
            except importlib.metadata.PackageNotFoundError:
                found = "0"
            if _numbers(found) < _numbers(match[2]):
                unmet.append(need)
    if unmet:
        cure = "pip install " + " ".join(f"'{need}'" for need in unmet)
        yield problem("onemesh", f"{version} lacks {', '.join(unmet)}", f"`{cure}`")
    else:
        yield Result("onemesh", version)


def assess(facts: Facts, env: Mapping[str, str]) -> Iterator[Result]:
    """torch, the driver, the GPUs and the back ends."""
    if "torch" not in facts:
        error = facts.get("build_error") or facts["driver_error"]
        cure = next((cure for pattern, cure in _IMPORT_CURES if re.search(pattern, error)), _REINSTALL)
        yield problem("torch", f"`import torch` fails: {error}", cure)
        return
    built = (
        f"CUDA {facts['cuda']}" if facts["cuda"] else f"ROCm {facts['hip']}" if facts["hip"] else "CPU only"
    )
    if _numbers(facts["torch"]) < _LEAST_TORCH:
        least = "{}.{}".format(*_LEAST_TORCH)
        yield problem("torch", f"{facts['torch']} is older than {least}", f"`pip install 'torch>={least}'`")
    else:
        yield Result("torch", f"{facts['torch']}, built for {built}")
    yield _driver(facts)
    yield _gpus(facts, env)
    names = [f"nccl {facts['nccl']}" if name == "nccl" else name for name in facts["backends"]]
    needed = ["gloo", "nccl"] if len(facts.get("gpus", ())) > 1 else ["gloo"]
    if missing := [name for name in needed if name not in facts["backends"]]:
        yield problem("back ends", f"torch was built without {' and '.join(missing)}", _REINSTALL)
    else:
        yield Result("back ends", ", ".join(names))


def all_reduce(facts: Facts) -> Iterator[Result]:
    """The outcome of the probe's job on 2 ranks."""
    cure = (
        "the ranks must reach each other on loopback: check GLOO_SOCKET_IFNAME and a firewall. "
        "For NCCL, NCCL_DEBUG=INFO says more, and NCCL_P2P_DISABLE=1 often helps."
    )
    if "all_reduce_error" in facts:
        yield problem("all-reduce", f"failed on 2 ranks: {facts['all_reduce_error']}", cure)
    elif (result := facts.get("all_reduce")) and result["sums"] != [3, 3]:
        yield problem("all-reduce", f"1 + 2 gave {result['sums']} over {result['backend']}", cure)
    elif result:
        yield Result("all-reduce", f"right on 2 ranks over {result['backend']}, in {result['seconds']:.1f} s")


def _driver(facts: Facts) -> Result:
    driver, built = facts.get("driver_cuda"), facts["cuda"]
    if not driver:
        return Result("driver", "no NVIDIA driver")
    if not built:
        return problem("driver", f"it runs CUDA {driver}, but this torch has no CUDA", _REINSTALL)
    # Within a major version, a newer build runs on an older driver.
    if _numbers(driver)[0] < _numbers(built)[0]:
        cure = f"update the driver, or install a torch built for CUDA {_numbers(driver)[0]}"
        return problem("driver", f"it runs CUDA up to {driver}, but torch needs {built}", cure)
    return Result("driver", f"runs CUDA up to {driver}")


def _gpus(facts: Facts, env: Mapping[str, str]) -> Result:
    if "gpus_error" in facts:
        return problem("GPUs", f"torch cannot open them: {facts['gpus_error']}", "see what `nvidia-smi` says")
    if not facts["gpus"] and facts.get("driver_cuda") and facts["cuda"]:
        if "CUDA_VISIBLE_DEVICES" in env:
            text = f"none, with CUDA_VISIBLE_DEVICES={env['CUDA_VISIBLE_DEVICES']!r}"
            return warning("GPUs", text, "unset it, or name GPUs that exist")
        return warning("GPUs", "none, though there is a driver", "a container needs `docker run --gpus all`")
    if not facts["gpus"]:
        return Result("GPUs", "none; jobs run on the CPU, and `onemesh rehearse` has virtual ones")
    codes = re.findall(r"(sm|compute)_(\d+)", " ".join(facts["architectures"]))
    for name, _, level in facts["gpus"]:
        # A binary serves its own generation; PTX (`compute`) is compiled for any later one.
        fits = [int(n) <= level and (kind == "compute" or int(n) // 10 == level // 10) for kind, n in codes]
        if codes and not any(fits):
            return problem("GPUs", f"this torch has no kernels for the {name} (sm_{level})", _REINSTALL)
    kinds = [f"{name} ({size / 2**30:.0f} GiB)" for name, size, _ in facts["gpus"]]
    return Result("GPUs", ", ".join(f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds)))


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version.partition("+")[0])[:3])
