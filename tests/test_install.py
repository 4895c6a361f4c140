"""Installed from a wheel and from a git URL, outside the checkout, onemesh trains."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import THOROUGH

ROOT = Path(__file__).parent.parent
SCRIPT = """
import torch, onemesh as om
run = om.Run(device="cpu")
model = run.model(torch.nn.Linear(2, 1))
for _, x in run.loader(torch.randn(9, 2), 4).steps(60):
    model.zero_grad()
    loss = run.backward((model(x) - 1).square().mean())
    for parameter in model.parameters():
        parameter.data -= 0.2 * parameter.grad
run.print(om.__file__, loss.item())
"""


def call(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"] if THOROUGH else ["wheel"])
def test_an_installed_copy_trains(tmp_path, source):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--no-isolation", project)
        (package,) = project.glob("dist/*.whl")
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for command in (["init"], ["add", "."], ["commit", "--message", "Test"]):
            call("git", *identity, *command, cwd=project)
        package = f"git+{project.as_uri()}"
    call(
        sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, package
    )
    shutil.rmtree(project)
    (tmp_path / "train.py").write_text(SCRIPT)
    env = {**os.environ, "PYTHONPATH": str(site)}
    command = site / "bin/onemesh", "run", "-n", 2, "--devices", "cpu", "train.py"
    path, loss = call(*command, cwd=tmp_path, env=env).split()[-2:]
    assert Path(path).parent == site / "onemesh"
    assert (site / "onemesh/py.typed").exists()
    assert float(loss) < 1e-3
