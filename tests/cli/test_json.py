"""`--json` means the same in every command, and never takes the user's script for its file."""

import importlib
import json
from pathlib import Path

import pytest
from jobs import Job

from onemesh.cli._report import mark_bare_json

KEYS = {"command", "ok", "exit_code", "report", "findings", "notes"}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("package").mkdir()
    texts = dict.fromkeys(["train.py", "train", "package/__main__.py", "package/main.py"], "print(1)")
    texts |= {"empty": "", "empty.py": "", "earlier": '{"exit_code": 0}', "book.ipynb": '{"cells": []}'}
    for name, text in (texts | {"out.json": "anything"}).items():
        Path(name).write_text(text)


def reading(name, line):
    """The file for the JSON, and the command's argument."""
    command = importlib.import_module(f"onemesh.cli.{name}").command
    given = command.make_context(name, mark_bare_json(command, line.split())).params
    return given["json_path"] and str(given["json_path"]), given.get("path") or " ".join(
        given.get("target", ())
    )


@pytest.mark.parametrize("name", ["check", "rehearse", "fit"])
@pytest.mark.parametrize(
    ("line", "file", "script"),
    [
        ("--json train.py -n 5 --json x", "-", "train.py -n 5 --json x"),
        ("--json absent.py train.py", "-", "absent.py train.py"),
        ("--json empty.py train.py", "-", "empty.py train.py"),
        ("--json train train.py", "-", "train train.py"),
        ("--json book.ipynb train.py", "-", "book.ipynb train.py"),
        ("--json package out.json", "-", "package out.json"),
        ("--json absent", "-", "absent"),
        ("--json -n 2 train", "-", "train"),
        ("--json -m package.main x", "-", "package.main x"),
        ("-m --json package.main x", "-", "package.main x"),
        ("-m --json new package.main", "new", "package.main"),
        ("-n 2 --json out.json train x", "out.json", "train x"),
        ("--json new -n 2 train.py", "new", "train.py"),
        ("--json empty train.py", "empty", "train.py"),
        ("--json earlier train.py", "earlier", "train.py"),
        ("--json=train train.py", "train", "train.py"),
        ("train.py --json train", None, "train.py --json train"),
    ],
)
def test_the_word_after_it_is_the_file_unless_it_is_the_script(name, line, file, script):
    assert reading(name, line) == (file, script)


@pytest.mark.parametrize(
    ("name", "line", "file", "path"),
    [
        ("inspect", "--json package --verify", "-", "package"),
        ("inspect", "--json s3://bucket/run --verify", "-", "s3://bucket/run"),
        ("inspect", "--json new package", "new", "package"),
        ("inspect", "package --json new", "new", "package"),
        ("inspect", "package --json", "-", "package"),
        ("doctor", "--json", "-", ""),
        ("doctor", "--json new", "new", ""),
    ],
)
def test_commands_without_a_script_read_it_alike(name, line, file, path):
    assert reading(name, line) == (file, path)


def test_an_error_is_a_report_too(tmp_path):
    with Job(tmp_path, "inspect", "--json", "absent") as job:
        assert (job.wait().code, job.err) == (2, "")
    report = json.loads(job.out)
    assert report.keys() == KEYS and (report["ok"], report["exit_code"]) == (False, 2)
    assert report["findings"][0].keys() == {"kind", "message", "where", "hint"}
    with Job(tmp_path, "check", "--json", "out.json", "--mesh", "nothing", "train.py") as job:
        assert (job.wait().code, job.out) == (2, "")
    report = json.loads(Path("out.json").read_text())
    assert report.keys() > KEYS and (report["verdict"], report["report"]) == ("error", job.err.rstrip())
