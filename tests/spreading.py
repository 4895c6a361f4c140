"""Run a script as `python` does and as `onemesh spread` does, and compare all that they leave."""

import re
import sys
import warnings
from pathlib import Path

import pytest
import torch
from jobs import Job
from safetensors.torch import load_file

from onemesh._util import pytree
from onemesh.job.launcher import Script

SCRIPTS = Path(__file__).parent / "tools/spread/scripts"

_NUMBER = re.compile(r"-?\d+\.\d*(?:e[-+]?\d+)?")


def _as_python():
    Script(sys.argv[1], sys.argv[2:]).run()
    sys.stdout.flush()
    sys.exit()


def _show_warnings():
    """A fork of pytest would only record them."""
    warnings.showwarning = lambda *warning: sys.stderr.write(warnings.formatwarning(*warning[:4]))


def start(folder: Path, command: str, script, *args, env=None, fails=False) -> Job:
    """`command` is `python`, or onemesh's, as in `spread -n 2`. Both are forked from this process."""
    folder.mkdir(exist_ok=True)
    words, before = ([], _as_python) if command == "python" else (command.split(), _show_warnings)
    env = {
        "PYTHONHASHSEED": "0",
        "HF_HUB_OFFLINE": "1",
        **(env or {}),
    }  # or `--seed` starts a new interpreter
    with Job(folder, *words, SCRIPTS / script, *args, env=env, before=before) as job:
        job.wait(200)
    assert bool(job.code) == fails, job.out + job.err
    return job


def assert_same_text(found: str, expected: str, tolerance: float):
    assert _NUMBER.sub("#", found) == _NUMBER.sub("#", expected)
    found, expected = ([float(one) for one in _NUMBER.findall(text)] for text in (found, expected))
    assert found == pytest.approx(expected, rel=tolerance, abs=tolerance)


def _files(folder: Path) -> list[Path]:
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix not in (".out", ".err"))
    return sorted(path.relative_to(folder) for path in paths)


def tensors_of(path: Path) -> dict:
    """Every leaf of a checkpoint, which must open without onemesh."""
    assert b"onemesh" not in path.read_bytes() and b"torch.distributed" not in path.read_bytes(), path
    saved = load_file(path) if path.suffix == ".safetensors" else torch.load(path, weights_only=False)
    leaves = pytree.leaves(saved.state_dict() if isinstance(saved, torch.nn.Module) else saved)
    return {name: leaf for name, leaf in leaves if isinstance(leaf, torch.Tensor)}


def assert_same(job: Job, reference: Job, tolerance: float):
    """The same output, the same files, and in those the same tensors and figures."""
    assert_same_text(job.out, reference.out, tolerance)
    assert _files(job.folder) == _files(reference.folder)
    for path in _files(reference.folder):
        found, expected = job.folder / path, reference.folder / path
        if path.suffix in (".pt", ".pth", ".ckpt", ".safetensors") or path.name == "optimizer.bin":
            found, expected = tensors_of(found), tensors_of(expected)
            assert list(map(type, found.values())) == list(map(type, expected.values())), path
            torch.testing.assert_close(
                found, expected, rtol=tolerance, atol=tolerance, msg=f"{path}: {{}}".format
            )
        elif path.suffix == ".csv" or path.name == "config.json":
            assert_same_text(found.read_text(), expected.read_text(), tolerance)
