"""In the sandbox, functions on files give what they would without it, and change nothing."""

import fcntl
import functools
import glob
import importlib
import os
import pickle
import random
import shutil
import sqlite3
import stat
import subprocess
import sys
import tarfile
import tempfile
from os import unlink as imported_unlink
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from onemesh.tools import sandbox
from onemesh.tools.sandbox import file_functions, landlock

needs_landlock = pytest.mark.skipif(landlock.version() < 3, reason="needs Linux 6.2 with Landlock")


@pytest.fixture(params=["as it is", 1, 0])
def any_kernel(request, monkeypatch):
    """The first Landlock forbids renames between folders. With none, only the redirection keeps files."""
    if request.param != "as it is":
        version = min(request.param, landlock.version())
        monkeypatch.setattr(landlock, "version", lambda: version)


def plant(top):
    for folder in ("a/a/a", "a/b", "b", "old/sub"):
        (top / folder).mkdir(parents=True)
    for file in ("c", "a/c", "a/a/c", "a/a/b", "log.txt", "spare", "old/kept", "old/sub/inner"):
        (top / file).write_text(file)
    for link, target in {"d": "a/a", "a/d": "../c", "b/d": "nowhere", "b/a": "../a/d"}.items():
        (top / link).symlink_to(target)
    return top


def tree(top="."):
    found = {}
    for entry in os.scandir(top):
        assert entry.name in os.listdir(top)
        if entry.is_symlink():
            found[entry.name] = "link", os.readlink(entry)
        else:
            content = tree(entry) if entry.is_dir() else Path(entry).read_bytes()
            found[entry.name] = stat.S_IMODE(entry.stat().st_mode), content
    return found


def write(mode, path, _):
    with open(path, mode) as file:
        file.write(mode)
        return file.name


def with_folder(function, path, other):
    folder = os.open(os.path.dirname(path) or ".", os.O_RDONLY | os.O_DIRECTORY)
    try:
        return function(os.path.basename(path), other, folder)
    finally:
        os.close(folder)


def chmod_descriptor(path, _):
    os.fchmod(descriptor := os.open(path, os.O_RDONLY), 0o750)
    os.close(descriptor)


OPERATIONS = [
    *(functools.partial(write, mode) for mode in ("w", "a", "x", "r+")),
    chmod_descriptor,
    lambda path, other: os.rename(path, other),
    lambda path, other: Path(path).replace(other) and None,
    lambda path, other: os.symlink(other, path),
    lambda path, _: os.mkdir(path),
    lambda path, _: os.mkdir(f"{path}/"),
    lambda path, _: os.rmdir(path),
    lambda path, _: os.unlink(os.fsencode(path)),
    lambda path, _: shutil.rmtree(path),
    lambda path, _: os.truncate(path, 1),
    lambda path, _: os.chmod(path, 0o700),
    lambda path, _: (bool(os.stat(path)), os.utime(path, (5, 7)), os.stat(path).st_mtime),
    lambda path, _: Path(path).read_text(),
    lambda path, _: sorted(os.listdir(path)),
    lambda path, _: (os.path.exists(path), os.path.lexists(path), os.access(f"{path}/", os.F_OK)),
    lambda path, _: os.path.relpath(os.path.realpath(path)),
    functools.partial(with_folder, lambda name, _, folder: os.unlink(name, dir_fd=folder)),
    functools.partial(with_folder, lambda name, other, folder: os.rename(name, other, src_dir_fd=folder)),
]


def random_work(top, seeds):
    """Returns each step with its result or its error, and the final tree."""
    history = []
    for seed in seeds:
        os.chdir(top / str(seed) / "inner")
        rng = random.Random(seed)
        for _ in range(60):
            paths = ["/".join(rng.choices("abcd", k=rng.choice([1, 1, 2, 2, 3]))) for _ in range(2)]
            number = rng.randrange(len(OPERATIONS))
            try:
                result = OPERATIONS[number](*paths)
            except OSError as error:  # where a rename has two faults, either may be named
                result = "failed" if error.filename2 else (error.errno, error.filename)
            history.append((seed, number, paths, result))
        history.append(tree(".."))
    return history


def test_random_operations_give_what_they_do_on_the_disk(
    tmp_path, monkeypatch, sandboxed, hashes, any_kernel
):
    seeds = range(int(os.environ.get("SEEDS", 25)))
    for name in ("real", "viewed"):
        for seed in seeds:
            plant(tmp_path / name / str(seed) / "inner")
    monkeypatch.chdir(tmp_path)
    before, expected = hashes(tmp_path / "viewed"), random_work(tmp_path / "real", seeds)
    monkeypatch.chdir(tmp_path)
    for found, wanted in zip(sandboxed(random_work, tmp_path / "viewed", seeds), expected, strict=True):
        assert found == wanted
    assert hashes(tmp_path / "viewed") == before
    assert sandboxed(random_work, tmp_path / "viewed", seeds, write=[tmp_path / "viewed"]) == expected
    assert tree(tmp_path / "viewed") == tree(tmp_path / "real")


def library_work():
    """Returns what it has read."""
    seen = []
    Path("new/deep").mkdir(parents=True)
    torch.save(torch.ones(1), "new/deep/a.pt")
    seen.append(torch.load("new/deep/a.pt", mmap=True).tolist())
    safetensors.torch.save_file({"w": torch.ones(2)}, "old/b.safetensors")
    safetensors.numpy.save_file({"w": np.ones(3)}, Path("d/c"))
    seen.append(safetensors.numpy.load_file("a/a/c")["w"].tolist())
    if hasattr(torch.jit, "load"):
        torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), "spare")
        torch.jit.trace(torch.neg, torch.ones(1)).save("a/a/b")
        seen += [torch.jit.load(name)(torch.ones(1)).item() for name in ("spare", "a/a/b")]
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), "relu.pt2")
    seen.append(torch.export.load("relu.pt2").module()(-torch.ones(2)).tolist())
    with torch.profiler.profile() as profile:
        torch.ones(1)
    profile.export_chrome_trace("new/trace.json")
    torch.from_file("log.txt", shared=True, size=3, dtype=torch.uint8).fill_(65)
    np.memmap("log.txt", mode="r+")[3] = 66
    (store := torch.distributed.FileStore("new/store", 2)).set("key", "value")
    seen.append(store.get("key"))
    np.save("old/c", np.arange(3))
    with tempfile.NamedTemporaryFile("w", dir="old", delete=False) as draft:
        draft.write("whole")
    with tempfile.NamedTemporaryFile(dir="old"), tempfile.TemporaryFile(dir="old"):
        os.replace(draft.name, "old/kept")
    with tempfile.TemporaryDirectory() as temporary:
        os.symlink(os.path.abspath("c"), f"{temporary}/link")
        Path(temporary, "link").write_text("through a link")
        shutil.move("a/b", temporary)
        Path(temporary, "b/made").write_text("far away")
        shutil.move(f"{temporary}/b", "back")
    os.link("a/c", "hard")
    Path("hard").write_text("under both names")
    shutil.copytree("old", "copy")
    shutil.move("new", "moved")
    os.rename("old/sub", "sub")
    shutil.rmtree("old")
    os.mkdir("old")
    with tarfile.open("logs.tar", "w") as archive:
        archive.add("log.txt")
    for name, options in [("runs.db", {}), ("file:runs.db?mode=rw", {"uri": True})]:
        with sqlite3.connect(name, **options) as database:
            database.execute("insert into runs values (?)", [name])
    seen.append(sqlite3.connect("file:runs.db?mode=ro", uri=True).execute("select * from runs").fetchall())
    Path("made_by_script.py").write_text("VALUE = 7")
    sys.path.insert(0, os.getcwd())
    seen.append(importlib.import_module("made_by_script").VALUE)
    os.chdir("moved/deep")
    Path("../../above").write_text(os.path.relpath(os.getcwd(), sys.path[0]))
    child = "import os; open('child', 'w').write(open('../../above').read()); os.remove('../../c')"
    subprocess.run([sys.executable, "-c", child], check=True)
    os.chdir(sys.path.pop(0))
    seen.append(safetensors.torch.load_file("copy/b.safetensors")["w"].tolist())
    seen.append(pickle.loads(pickle.dumps([open, os.remove])) == [open, os.remove])
    for name in ("logs.tar", "runs.db", "relu.pt2", "spare", "a/a/b", "moved/trace.json", "moved/store"):
        assert os.path.getsize(name)
        imported_unlink(name)
    for name in ("moved/deep/a.pt", *glob.glob("runs.db-*")):
        os.remove(name)
    return seen, sorted(glob.glob("**", recursive=True)), sorted(map(str, Path().rglob("*"))), tree()


@pytest.mark.filterwarnings("ignore")
def test_libraries_find_what_they_wrote(tmp_path, monkeypatch, sandboxed, hashes):
    for name in ("real", "viewed"):
        with sqlite3.connect(plant(tmp_path / name) / "runs.db") as database:
            database.executescript("pragma journal_mode=wal; create table runs (name)")
        database.close()
    before = hashes(tmp_path / "viewed")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.chdir(tmp_path / "viewed")
    found = sandboxed(library_work)
    assert hashes(tmp_path / "viewed") == before
    monkeypatch.chdir(tmp_path / "real")
    assert found == library_work()


def test_every_listed_function_is_one_of_the_installed_versions(sandboxed):
    def missing():
        for signature in (each for signatures in file_functions.FUNCTIONS.values() for each in signatures):
            module, _, name = signature.partition("(")[0].partition(":")
            if importlib.util.find_spec(module.partition(".")[0]) and (
                hasattr(torch.jit, "load") or "Script" not in name
            ):
                found = functools.reduce(
                    lambda o, n: getattr(o, n, None), name.split("."), importlib.import_module(module)
                )
                if not hasattr(found, "parameters") and name != "jit.load":
                    yield signature

    assert sandboxed(lambda: list(missing())) == []


def test_a_renamed_folder_costs_no_copy(tmp_path, sandboxed):
    def work():
        os.rename(tmp_path / "big", tmp_path / "old")
        files = Path(sandbox.current().upper.folder).rglob("*")
        return (tmp_path / "old/weights").read_bytes()[-3:], max(path.lstat().st_size for path in files)

    (tmp_path / "big").mkdir()
    (tmp_path / "big/weights").write_bytes(bytes(1 << 20) + b"end")
    end, largest = sandboxed(work)
    assert end == b"end" and largest < 1 << 16


def test_processes_that_append_at_once_lose_no_line(tmp_path, sandboxed):
    def work():
        children = []
        for number in range(6):
            if not (pid := os.fork()):
                with open(tmp_path / "log", "a") as log:
                    log.write(f"{number}\n")
                os._exit(0)
            children.append(pid)
        for pid in children:
            os.waitpid(pid, 0)
        return (tmp_path / "log").read_text().split()

    (tmp_path / "log").write_text("old\n" * 500_000)
    lines = sandboxed(work)
    assert (len(lines), sorted(lines[-6:])) == (500_006, list("012345"))


def test_a_lock_on_a_folder_neither_meets_a_real_jobs_nor_fails_to_exclude(tmp_path, sandboxed):
    def lock():
        fcntl.flock(descriptor := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        return descriptor

    def work():
        lock()
        with pytest.raises(BlockingIOError):
            lock()

    held = lock()
    sandboxed(work)
    os.close(held)


def test_write_makes_one_folder_real_and_loses_nothing_that_leaves_it(tmp_path, monkeypatch, sandboxed):
    def work():
        shutil.rmtree("b")
        os.mkdir("b")
        Path("b/new").write_text("real")
        os.rename("c", "b/c")
        os.symlink("../log.txt", "b/out")
        Path("b/out").write_text("outside")
        os.rename("b/new", "away")
        subprocess.run(["sh", "-c", "echo child > b/child"], check=True)
        return sorted(os.listdir("b")), os.path.exists("c"), Path("log.txt").read_text()

    monkeypatch.chdir(plant(tmp_path))
    before = tree()
    assert sandboxed(work, write=["b"]) == (["c", "child", "out"], False, "outside")
    after = tree()
    assert {name: content for name, (_, content) in after["b"][1].items()} == {
        "c": b"c",
        "child": b"child\n",
        "new": b"real",
        "out": "../log.txt",
    }
    assert after | {"b": None} == before | {"b": None}


def test_only_its_library_writes_to_a_cache(tmp_path, monkeypatch, sandboxed):
    def work():
        torch.hub.download_url_to_file(
            (tmp_path / "served").as_uri(), str(cache / "download"), progress=False
        )
        torch.save(1, cache / "mine.pt")
        (cache / "best.pt").unlink()
        (tmp_path / "cache/runs").mkdir()
        return sorted(os.listdir(cache))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("TORCH_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE"):
        monkeypatch.delenv(name, raising=False)
    (cache := tmp_path / "cache/torch/hub").mkdir(parents=True)
    for path in (cache / "best.pt", tmp_path / "served"):
        path.write_text(path.name)
    assert sandboxed(work) == ["download", "mine.pt"]
    assert {path.name: path.read_text() for path in cache.iterdir()} == {
        "best.pt": "best.pt",
        "download": "served",
    }
    assert os.listdir(tmp_path / "cache") == ["torch"]


def test_files_in_shared_memory_are_the_users_too(sandboxed):
    def work(path):
        path.write_text("new")
        return path.read_text(), torch.ones(2).share_memory_().is_shared()

    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        assert sandboxed(work, Path(file.name)) == ("new", True)
        assert file.read() == b""


@needs_landlock
def test_the_kernel_stops_other_programs(tmp_path, monkeypatch, sandboxed, hashes):
    commands = ["echo > c", "echo > new", "rm -r a", "mv c e", "ln c $TMPDIR/c", "truncate -s0 c", "mkdir e"]
    monkeypatch.chdir(plant(tmp_path))
    before = hashes(tmp_path)
    codes = sandboxed(lambda: [subprocess.run(c, shell=True).returncode for c in [*commands, "cp c $TMPDIR"]])
    assert all(codes[:-1]) and codes[-1] == 0
    assert hashes(tmp_path) == before
