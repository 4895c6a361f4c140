"""Paths and URLs, and the reading of byte ranges."""

import os
import pathlib
import sys
import warnings

import fsspec
import pytest
import torch
import xxhash
from fsspec.implementations.local import LocalFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st
from state.checkpoint.support import Net, load, same, save, weights, world

import onemesh as om
from onemesh.state.checkpoint import Checkpoints, load_weights, save_weights
from onemesh.state.checkpoint.summary import describe
from onemesh.state.storage import locations, ranges, remote
from onemesh.state.storage.files import Read


def test_a_store_with_real_folders_keeps_checkpoints_and_weights(tmp_path):
    url = f"memory://{tmp_path.name}"
    for seed in (1, 2):
        newest = save(f"{url}/run/", {"model": Net(seed)}, keep=1)
        save_weights(world(), Net(seed), f"{url}/hub", max_file_size=500)
    assert newest == f"{url}/run/checkpoint-000002"
    assert [name for name in fsspec.filesystem("memory").find(url) if "/." in name or "000001/" in name] == []
    models = [load(place, {"model": Net()})["model"] for place in (f"{url}/run", newest)] + [Net()]
    load_weights(world(), models[2], f"{url}/hub")
    same([weights(each) for each in models], [weights(Net(2))] * 3)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The class of a back end for `mock://`, which counts as a bucket store and has real folders."""

    class Hierarchical(LocalFileSystem):
        cachable = False

        def __init__(self):
            super().__init__(auto_mkdir=True)

        @classmethod
        def _strip_protocol(cls, path):
            return path.replace("mock://", f"{tmp_path}/")

    (tmp_path / "bucket").mkdir()
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "mock", Hierarchical)
    monkeypatch.setattr(remote, "_BUCKET_STORES", {"mock"})
    monkeypatch.setattr(remote, "_answered", set())
    return Hierarchical


@pytest.mark.parametrize("removed_by", ["rmdir", "rm_file", None])
def test_in_a_bucket_with_real_folders_an_empty_one_is_no_checkpoint(tmp_path, bucket, removed_by):
    if removed_by != "rmdir":
        bucket.rmdir = lambda fs, path: None
    if removed_by == "rm_file":
        bucket.rm_file = lambda fs, path: (os.rmdir if os.path.isdir(path) else os.remove)(path)
    url, folder, state = "mock://bucket/run", tmp_path / "bucket" / "run", {"step": 0}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (folder / "checkpoint-000001").mkdir(parents=True)  # of a first save that failed
        assert Checkpoints().resume(world(), url, state) is None
        with pytest.raises(om.NotFoundError, match="does not exist"):
            Checkpoints().resume(world(), f"{url}/checkpoint-000001", state)
        for step in (2, 3):
            save(url, {"step": step}, keep=1)
        (folder / "checkpoint-000004").mkdir()
        Checkpoints().resume(world(), url, state)
    assert (state, (folder / "checkpoint-000002").exists()) == ({"step": 3}, removed_by is None)


def _error(cause=None, **attributes):
    error = RuntimeError("no")
    error.__cause__ = cause
    vars(error).update(attributes)
    return error


@pytest.mark.parametrize(
    "error",
    [OSError("Forbidden: b/bucket/o"), _error(code=401), _error(status_code=403), _error(_error(status=403))],
    ids=["gcsfs", "gcsfs without credentials", "azure", "wrapped"],
)
def test_a_denial_from_a_store_that_has_answered_is_not_tried_again(bucket, error, monkeypatch):
    monkeypatch.setenv("ONEMESH_STORAGE_PATIENCE", "1")
    save("mock://bucket/run", {})
    tries = []

    def refuse(*args, **kwargs):
        tries.append(args)
        raise error

    bucket.open = refuse
    with pytest.raises(om.CheckpointError, match=r"(?s)access is denied.*their rights"):
        locations.resolve("run.save", "mock://bucket/file").write_bytes(b"")
    assert len(tries) == 1


def test_a_file_url_and_a_tilde_are_paths_for_save_and_for_inspect(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert save("~/run", {}) == tmp_path / "run" / "checkpoint-000001"
    assert save(f"file://{tmp_path}/run", {}) == tmp_path / "run" / "checkpoint-000002"
    assert describe("~/run", check_bytes=True, list_tensors=False)[1] == []


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("~no-such-user/run", "no user's home folder"),
        (pathlib.Path("s3://bucket/run"), "pass it as a string: 's3://bucket/run'"),
        ("s3://", "must be like s3://bucket/folder"),
        ("s4://bucket/run", "knows no protocol 's4'"),
        ("gs://bucket/run", "pip install gcsfs"),
        (None, "needs a path or a URL"),
    ],
)
def test_what_leads_nowhere_gets_one_clear_error(path, words, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(om.Error, match=words):
        save(path, {})


def test_a_password_in_a_url_is_not_shown():
    assert str(locations.resolve("run.save", "ftp://me:secret@host/run") / "a") == "ftp://me:***@host/run/a"
    assert str(locations.resolve("run.load", "ftp://host/w?sv=1&sig=a%2Bb")) == "ftp://host/w?sv=1&sig=***"


def test_a_tool_can_send_a_url_to_a_folder_of_its_own(tmp_path):
    with locations.redirected(lambda kind, path: tmp_path):
        save("memory://redirected", {"w": torch.ones(1)})
    assert not fsspec.filesystem("memory").exists("redirected")
    same(load(tmp_path, {"w": None}), {"w": torch.ones(1)})


RANGES = st.lists(st.tuples(st.integers(0, 200), st.integers(1, 56)), max_size=8).map(sorted)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(RANGES, RANGES, st.integers(0, 200))
def test_any_ranges_come_right_whatever_was_cached(verified, wanted, room):
    data = bytes(range(256))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (("_LARGEST", 24), ("_AT_ONCE", 60), ("_GAP", 5)):
            patch.setattr(ranges, name, value)
        reader = ranges.RangeReader(lambda requests: [data[start:end] for _, start, end in requests])
        reader._room = room
        checksums = reader.checksums("f", verified)
        reads = [Read("f", at, memoryview(bytearray(length))) for at, length in wanted]
        reader.fill(reads)
    assert checksums == [xxhash.xxh3_64_hexdigest(data[at : at + length]) for at, length in verified]
    assert [read.memory for read in reads] == [data[at : at + length] for at, length in wanted]
