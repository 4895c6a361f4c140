"""The code in the manual runs.

A `python` block is a whole script, run on two ranks, or on as many as `<!-- ranks: N -->` above it says.
A `diff` block that imports torch is two scripts, which must print the same.
"""

import re
import runpy
import textwrap
from pathlib import Path

import pytest
from jobs import Job

import onemesh as om

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^(?:<!-- ranks: (\d+) -->\n)? *```(python|diff)\n(.*?)^ *```", re.M | re.S)


def blocks(language):
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        for match in BLOCK.finditer(text):
            if match[2] == language and (language == "python" or "import torch," in match[3]):
                name = f"{page.name}:{text[: match.start()].count(chr(10)) + 1}"
                yield pytest.param(match[3], match[1] and int(match[1]), id=name)


def output(folder, code, ranks):
    (folder / "train.py").write_text(textwrap.dedent(code))
    with Job(folder, "run", "-n", ranks, "--devices", "cpu", "train.py") as job:
        assert job.wait().code == 0, job.err
    assert "ExactnessWarning" not in job.err and "SpeedWarning" not in job.err
    return job.out


def side(diff, mark):
    return "\n".join(line[1:] for line in diff.splitlines() if line[:1] in ("", " ", mark))


@pytest.mark.parametrize(("code", "ranks"), list(blocks("python")))
def test_a_script_runs(tmp_path, code, ranks):
    output(tmp_path, code, ranks or 2)


@pytest.mark.parametrize(
    ("diff", "ranks"), [one for one in blocks("diff") if one.id.startswith("porting.md")]
)
def test_a_ported_script_prints_what_the_original_did(tmp_path, diff, ranks):
    before, after = output(tmp_path, side(diff, "-"), ranks or 1), output(tmp_path, side(diff, "+"), 3)
    assert set(re.findall(r"-?\d\.\d{5}", after)) == {before.strip()}


def test_porting_from_one_gpu_changes_at_most_six_lines():
    diff = next(one.values[0] for one in blocks("diff") if one.id.startswith("porting.md"))
    hunks = re.findall(r"(?:^[-+].*\n)+", diff, re.M)
    assert 0 < sum(max(len(re.findall(f"^[{mark}]", hunk, re.M)) for mark in "-+") for hunk in hunks) <= 6


def test_the_reference_has_every_public_name():
    entries = re.findall(r"^::: onemesh\.([\w.]+)", (ROOT / "docs/reference.md").read_text(), re.M)
    listed = {name for entry in entries for name in entry.split(".")}
    errors = {name for name in om.__all__ if hasattr(om.errors, name)}
    assert set(om.__all__) - listed - errors <= {"to_consistent"}


def test_the_architecture_page_shows_the_real_layout():
    page, source = (ROOT / "docs/architecture.md").read_text(), ROOT / "src/onemesh"
    top = [path for path in source.iterdir() if not path.name.startswith(("__", "py."))]
    folders = [path for wing in top if wing.is_dir() for path in wing.glob("[a-z]*/")]
    pictured = set(re.findall(r"\w+(?:/|\.py)", page.split("```")[1])) - {"devices.py"}
    assert {name.rstrip("/") for name in pictured} == {
        p.name for p in top + [f for f in folders if f.is_dir()]
    }
    named = re.findall(r"`([\w/]+/(?:\w+\.py)?)`", page.partition("## Working on it")[0])
    assert [name for name in named if not ((source / name).exists() or (ROOT / name).exists())] == []


def test_private_torch_functions_are_called_only_where_the_page_says():
    source = ROOT / "src/onemesh"
    private = re.compile(
        r'(?<!")\b(torch|dist|nn|F)(\.\w+)*\._(?!_)|^ *from torch\S* import .*\b_[a-z]', re.M
    )
    users = [path.relative_to(source) for path in source.rglob("*.py") if private.search(path.read_text())]
    assert {str(path.parent) for path in users} <= {
        "_torch",
        "tools/virtual_gpu",
        "tools/fit",
        "global_tensor",
    }
    assert users


def test_the_list_of_patches_and_private_names_is_current_and_gives_each_a_reason():
    script = runpy.run_path(str(ROOT / "docs/torch_internals.py"))
    page = script["page"]()
    assert script["NO_REASON"] not in page and "`torch.autograd._engine_run_backward`" in page
    assert script["PAGE"].read_text() == page, "run `python docs/torch_internals.py`"


def test_the_architecture_page_traces_a_step_in_at_most_eight_files():
    section = (ROOT / "docs/architecture.md").read_text().split("\n## ")[1]
    assert section.startswith("A step") and 0 < len(set(re.findall(r"[\w/]+\.py", section))) <= 8
