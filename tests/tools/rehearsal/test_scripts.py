"""Whole scripts under `onemesh rehearse`: faulty ones, their mended twins, and correct ones."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from jobs import Job
from ranks import thorough

from onemesh.job.launcher import Script, run_job
from onemesh.tools.rehearsal.rehearsing import rehearse

HERE = Path(__file__).parent
SAME = "Expected all tensors to be on the same device"

# For each script: ranks, GPUs, the kinds of its findings, the first one's text, and the stray attribute.
FAULTY = {
    "plain_attribute": (None, 1, ["mismatch"], SAME, "Net.block.table"),
    "flat_ema": (None, 1, ["mismatch"], SAME, "Average.flat"),
    "arange_mask": (None, 1, ["mismatch"], SAME, None),
    "bare_cuda": (2, 2, ["shared-gpu", "idle-gpu"], "ranks 0-1 share GPU 0", None),
    "fixed_device": (3, 3, ["shared-gpu", "idle-gpu"], "ranks 0-2 share GPU 0", None),
    "load_without_map_location": (2, 2, ["foreign-gpu"], "rank 1 puts tensors on GPU 0", None),
    "ragged_outputs": (None, 2, ["gather"], "invalid shape [4, 303, 80], but expected [4, 170, 80]", None),
    "replica_parameters": (None, 2, ["error"], "StopIteration", None),
    "float_output": (None, 2, ["error"], "TypeError: 'float' object is not iterable", None),
    "to_numpy": (None, 1, ["mismatch"], "can't convert cuda:0 device type tensor to numpy", None),
    "cpu_collective": (2, 2, ["mismatch"], "No backend type associated with device type cpu", None),
    "third_gpu": (None, 2, ["no-such-gpu"], "CUDA error: invalid device ordinal", None),
    "batch_left_behind": (None, 1, ["mismatch"], "got mat1 is on cpu", None),
    "gpu_in_worker": (None, 1, ["forked"], "Cannot re-initialize CUDA in forked subprocess", None),
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rehearsed(source, ranks=None, gpus=1):
    Path("train.py").write_text(source)
    return rehearse(Script("train.py"), ranks, gpus, capture=True)


def source_of(folder, name):
    return (HERE / folder / f"{name}.py").read_text()


def marked(source, mark):
    lines = [number for number, line in enumerate(source.splitlines(), 1) if f"# {mark}" in line]
    return f"train.py:{lines[0]}" if lines else None


def assert_clean(verdict, outcome):
    assert verdict.code == 0, f"{outcome.output}\n{outcome.report}\n{verdict}"


def twins_by_process():
    """Scripts share a process, unless they join a group or depend on whether CUDA has started."""
    found = {}
    for name, (ranks, gpus, kinds, *_) in FAULTY.items():
        found.setdefault(name if ranks or kinds == ["forked"] else gpus, []).append(name)
    return found


def command(*args):
    with Job(Path.cwd(), "rehearse", *args) as job:
        return job.wait()


@pytest.mark.parametrize("name", FAULTY)
def test_faulty_script_is_caught_at_its_line(name):
    ranks, gpus, kinds, text, attribute = FAULTY[name]
    source = source_of("faulty", name)
    verdict, _ = rehearsed(source, ranks, gpus)
    assert [finding.kind for finding in verdict.findings] == kinds, verdict
    first = verdict.findings[0]
    assert text in first.message
    assert (first.made_at, first.attribute) == (marked(source, "made"), attribute)
    assert {finding.where for finding in verdict.findings} == {marked(source, "blamed")}
    assert first.hint
    assert verdict.code == 1


@pytest.mark.parametrize("names", list(twins_by_process().values()), ids=", ".join)
def test_mended_twins_pass(names):
    for name in names:
        mended = re.sub(r"^( *)\S.*[#;] mended: ", r"\1", source_of("faulty", name), flags=re.MULTILINE)
        Path(f"{name}.py").write_text(mended)
    source = f"import runpy\nfor name in {names}: runpy.run_path(name + '.py', run_name='__main__')"
    assert_clean(*rehearsed(source, *FAULTY[names[0]][:2]))


@pytest.mark.parametrize(("name", "ranks"), [("ddp", 2), ("fsdp", 2), ("mesh", 4)])
def test_distributed_script_matches_one_cpu(name, ranks):
    verdict, outcome = rehearsed(source_of("correct", name), ranks, ranks)
    assert_clean(verdict, outcome)
    assert [(process.rank, list(process.gpus)) for process in verdict.processes] == [
        (r, [r]) for r in range(ranks)
    ]


@thorough
def test_spawned_ranks_have_the_gpus_too():
    verdict, outcome = rehearsed(source_of("correct", "ddp"), gpus=2)
    assert_clean(verdict, outcome)
    assert {0, 1} <= {process.rank for process in verdict.processes}


@pytest.mark.parametrize(
    ("name", "package", "shapes"),
    [
        ("trainer", "transformers.trainer", [(None, 1), (None, 2), (2, 2)]),
        ("with_accelerate", "accelerate", [(None, 1), (2, 2)]),
        ("with_lightning", "lightning", [(None, 1), (None, 2)]),
    ],
)
def test_framework_gives_the_cpus_loss(name, package, shapes, tmp_path, monkeypatch):
    def loss(output):
        return float(re.search(r"loss (\d\S*)$", output, re.MULTILINE)[1])

    def as_python_would():
        for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
            del os.environ[variable]

    pytest.importorskip(package)  # once, for all the forked ranks
    script = Script(str(HERE / "correct" / f"{name}.py"))
    on_cpu = run_job(script, 1, prepare=as_python_would, capture=True, env={"CUDA_VISIBLE_DEVICES": ""})
    assert on_cpu.ok, on_cpu.report
    for ranks, gpus in shapes:
        (tmp_path / f"{ranks}-{gpus}").mkdir()
        monkeypatch.chdir(tmp_path / f"{ranks}-{gpus}")
        verdict, outcome = rehearse(script, ranks, gpus, capture=True)
        assert_clean(verdict, outcome)
        assert loss(outcome.output) == pytest.approx(loss(on_cpu.output), rel=1e-5)


@thorough
def test_libraries_can_be_imported_during_a_rehearsal():
    source = "import lightning, torch; from transformers import Trainer; torch.ones(1).cuda()"
    Path("train.py").write_text(source)
    with Job(Path.cwd(), command=[sys.executable, "-m", "onemesh", "rehearse", "train.py"]) as job:
        assert job.wait().code == 0, job.err


@pytest.mark.parametrize(
    ("line", "what"),
    [
        ("import flash_attn_that_is_absent", "A package that needs a real GPU"),
        ("raise ModuleNotFoundError(\"No module named 'triton'\")", "A Triton kernel"),
        ("__import__('ctypes').CDLL('libcudart_absent.so.12')", "A CUDA extension"),
        ("torch.ops.mine.kernel(x)", "An operator that torch has for CUDA alone"),
        ("torch.cuda.CUDAGraph()", "A CUDA graph"),
    ],
)
def test_what_needs_a_real_gpu_is_our_limit(line, what):
    prelude = (
        "import torch; x = torch.ones(2).cuda(); library = torch.library.Library('mine', 'DEF'); "
        "library.define('kernel(Tensor x) -> Tensor'); library.impl('kernel', torch.clone, 'CUDA')"
    )
    verdict, _ = rehearsed(f"{prelude}\n{line}\n")
    ((kind, where, message),) = [
        (finding.kind, finding.where, finding.message) for finding in verdict.findings
    ]
    assert (kind, where, verdict.code) == ("limit", "train.py:2", 2)
    assert message.startswith(f"{what} cannot be rehearsed")
    assert "no findings" in str(verdict)


def test_json_alone_is_all_that_standard_output_gets():
    Path("train").write_text(source := "import sys, torch; print('got', sys.argv[1:], torch.ones(1).cuda())")
    result = command("--json", "train", "train", "--json", "mine.json")
    report = json.loads(result.out)
    assert (result.code, report["command"], report["ok"], report["gpus"]) == (0, "rehearse", True, 1)
    assert "got ['train', '--json', 'mine.json']" in result.err and report["report"] not in result.err
    assert Path("train").read_text() == source and not Path("mine.json").exists()


def test_other_errors_and_exits_are_findings():
    verdict, _ = rehearsed("import torch\nassert torch.ones(1).is_cuda, 'must be on a GPU'\n")
    assert [(f.kind, f.where, f.message) for f in verdict.findings] == [
        ("error", "train.py:2", "AssertionError: must be on a GPU")
    ]
    verdict, _ = rehearsed("raise SystemExit(3)")
    assert [finding.kind for finding in verdict.findings] == ["error"]


def test_a_caught_fault_and_uncompiled_code_are_notes():
    source = """import contextlib, torch
with contextlib.suppress(RuntimeError):
    torch.ones(1, device="cuda:5")
assert torch.compile(torch.nn.Linear(2, 2).cuda(), fullgraph=True)(torch.ones(2, device=0)).is_cuda
"""
    verdict, outcome = rehearsed(source)
    assert_clean(verdict, outcome)
    assert [(note.kind, note.message, note.where) for note in verdict.notes] == [
        ("not-rehearsed", "torch.compile was not rehearsed: the code ran uncompiled", "train.py:4"),
        ("caught", "the script caught this: CUDA error: invalid device ordinal", "train.py:3"),
    ]


def test_ranks_may_choose_by_cuda_visible_devices(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    source = """import os, torch
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
assert torch.cuda.device_count() == 1 and str(torch.ones(1).cuda().device) == "cuda:0"
"""
    verdict, outcome = rehearsed(source, 2, 2)
    assert_clean(verdict, outcome)
    assert str(verdict).splitlines()[-3:] == [
        "GPU  used by  first at",
        "0    rank 0   train.py:3",
        "1    rank 1   train.py:3",
    ]


def test_a_script_that_stays_on_the_cpu_proves_nothing():
    verdict, _ = rehearsed("import torch; torch.ones(2).sum()")
    assert [finding.message for finding in verdict.findings] == ["no tensor was ever put on a GPU"]


def test_command_prints_the_finding_and_writes_json():
    script = HERE.parents[2] / "examples" / "faulty" / "stray_tensor.py"
    assert run_job(Script(str(script)), 1, capture=True, env={"CUDA_VISIBLE_DEVICES": ""}).ok
    result = command("--json", "findings.json", str(script))
    assert result.code == 1
    assert f"mismatch at {script}:14" in result.err
    assert f"is Encoder.positions and was made at {script}:11" in result.err
    written = json.loads(Path("findings.json").read_text())
    assert (written["ok"], written["findings"][0]["attribute"]) == (False, "Encoder.positions")
    assert written["usage"] == [{"rank": None, "gpus": [{"gpu": 0, "where": f"{script}:18"}]}]


@pytest.mark.parametrize(
    "options", [("--gpus", "0"), ("-n", "65"), ("--json", "absent/findings.json"), ("--json=train.py",)]
)
def test_command_refuses_bad_options_before_it_runs(options):
    Path("train.py").write_text("open('ran', 'w')")
    result = command(*options, "train.py")
    assert result.code == 2
    assert "Traceback" not in result.err
    assert not Path("ran").exists()


def test_a_script_with_virtual_gpus_of_its_own_gets_a_note_and_no_finding():
    lines = ["import torch, onemesh as om", "with om.testing.virtual_gpus(2):", "    torch.ones(2).cuda()"]
    verdict, _ = rehearsed("\n".join(lines), gpus=2)
    assert verdict.findings == []
    assert [(note.message, note.where) for note in verdict.notes] == [
        ("a virtual_gpus block has GPUs of its own, whose use is not shown here", "train.py:2")
    ]


def test_exit_handlers_still_have_their_gpus():
    verdict, outcome = rehearsed(
        "import atexit, torch, onemesh as om\n"
        "run = om.Run()\n"
        "atexit.register(lambda: print('last on', torch.ones(1, device=run.device).device))\n",
        ranks=2,
        gpus=2,
    )
    assert_clean(verdict, outcome)
    assert sorted(outcome.output.splitlines()) == ["last on cuda:0", "last on cuda:1"]
