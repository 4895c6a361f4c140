"""Damaged files are named before anything changes, and old checkpoints go only when that is safe."""

import os
import shutil
import time
import warnings

import pytest
import torch
from state.checkpoint.support import Net, flip, load, rewrite, same, save, shard, weights, world
from state.checkpoint.test_versions import HERE

import onemesh as om
from onemesh.state.checkpoint import Checkpoints, strict_json
from onemesh.state.checkpoint.summary import describe

DATA = "rank-0.safetensors"


def _resume(path, state):
    return Checkpoints().resume(world(), path, state)


def _names(path):
    return sorted(os.listdir(path))


@pytest.mark.parametrize("name", [DATA, "manifest.json"])
def test_a_flip_in_any_byte_is_found(tmp_path, name):
    path = save(tmp_path, {"w": torch.ones(3), "step": 10}) / name
    state = {"w": torch.zeros(3), "step": 0}
    for offset in range(path.stat().st_size):
        flip(path, offset)
        with pytest.raises(om.CheckpointError, match=name):
            load(tmp_path, state)
        flip(path, offset)
    same(state, {"w": torch.zeros(3), "step": 0})


def _pipe(path):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "checksum in 'model/": lambda c: flip(c / DATA, -200),
    "or its checksums": lambda c: flip(c / DATA, -1),
    "checksum in its header": lambda c: flip(c / DATA, 20),
    f"{DATA} has 100 bytes, not": lambda c: os.truncate(c / DATA, 100),
    f"{DATA} is missing": lambda c: (c / DATA).unlink(),
    f"{DATA} is not a regular file": lambda c: _pipe(c / DATA),
    f"{DATA} is a Git LFS pointer": lambda c: (c / DATA).write_text(
        "version https://git-lfs.github.com/spec"
    ),
    f"{DATA} is a pickle": lambda c: torch.save({}, c / DATA),
    "manifest.json is missing": lambda c: (c / "manifest.json").unlink(),
    "manifest.json is not valid JSON": lambda c: os.truncate(c / "manifest.json", 100),
    "json is missing": lambda c: [each.unlink() for each in c.iterdir()],
}


@pytest.mark.parametrize("words", DAMAGE)
def test_load_names_the_damage_and_resume_falls_back_loudly(tmp_path, words):
    older = save(tmp_path, {"model": Net(1), "step": 1})
    DAMAGE[words](save(tmp_path, {"model": Net(2), "step": 2}))
    state = {"model": Net(3), "step": 0}
    with pytest.raises(om.CheckpointError, match=words):
        load(tmp_path, state)
    same((weights(state["model"]), state["step"]), (weights(Net(3)), 0))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("ignore")
        _resume(tmp_path, state)
    assert [words in str(each.message) for each in warned] == [True]
    same((weights(state["model"]), state["step"]), (weights(Net(1)), 1))
    DAMAGE[words](older)
    with pytest.raises(om.CheckpointError, match=r"no checkpoint in .* is whole"):
        _resume(tmp_path, state)


def test_the_description_ends_with_the_damage_that_it_lists(tmp_path, capsys):
    save(tmp_path, {"step": 1})
    (missing := save(tmp_path, {"step": 2}) / DATA).unlink()
    text, damage = describe(tmp_path, check_bytes=True, list_tensors=False)
    assert damage == text.splitlines()[-1:] == [f"{missing} is missing"]
    assert "checkpoint-000001: format 2" in text and not capsys.readouterr().out


def test_damage_that_one_rank_finds_stops_all_before_any_changes(tmp_path):
    def main():
        save(tmp_path, {"model": shard(Net(1))})
        newest = save(tmp_path, {"model": shard(Net(2))})
        if world().rank == 0:
            flip(newest / "rank-2.safetensors", -1)
        model = shard(Net(3))
        with pytest.raises(om.CheckpointError, match=r"rank-2\.safetensors does not match"):
            load(tmp_path, {"model": model})
        untouched = weights(model)
        with warnings.catch_warnings(record=True):
            _resume(tmp_path, {"model": model})
        return untouched, weights(model)

    same(om.launch(main, 3), [(weights(Net(3)), weights(Net(1)))] * 3)


def test_all_bytes_are_verified_on_another_rank_count(tmp_path):
    def main(path):
        for name in ("rank-0.safetensors", "rank-1.safetensors", "rank-2.safetensors"):
            for offset in (9, -1, -150, -300):
                for repaired in (False, True):
                    world().barrier("flip")
                    if world().rank == 0:
                        flip(path / name, offset)
                    if not repaired:
                        with pytest.raises(om.CheckpointError, match=name):
                            load(path, {"model": Net()})

    om.launch(main, 2, om.launch(lambda: save(tmp_path, {"model": shard(Net())}), 3)[0])


def test_a_newer_format_is_refused_and_never_passed_over(tmp_path):
    save(tmp_path, {"step": 1})
    rewrite(save(tmp_path, {"step": 2}), lambda document: document.update(version=3, tensors="anything"))
    with pytest.raises(om.CheckpointError, match=r"(?s)format version 3, .* up to version 2.*upgrade"):
        _resume(tmp_path, {"step": 0})


def _move(document, name):
    document["files"][name] = document["files"].pop(DATA)


def _pieces(document):
    return next(iter(document["tensors"].values()))["pieces"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: _move(d, f"../{DATA}"), "points outside its folder"),
        (lambda d: _move(d, f"/{DATA}"), "points outside its folder"),
        (lambda d: _pieces(d).append(_pieces(d)[0]), "do not add up to its shape"),
        (lambda d: _pieces(d)[0].update(offset=0), "do not add up to its .* bytes"),
        (lambda d: _pieces(d)[0].update(offset=-1), "-1 is not a size"),
        (lambda d: d.update(run=[]), "no ranks"),
    ],
)
def test_a_manifest_of_version_1_that_is_wrong_despite_its_checksum_is_refused(tmp_path, change, words):
    rewrite(shutil.copytree(HERE / "version_1", tmp_path / "copy"), change)
    with pytest.raises(om.CheckpointError, match=words):
        load(tmp_path / "copy", {})


def _enlarge(document):
    document["tensors"]["w"]["shape"] = document["grids"][0]["cuts"][0] = [10**12]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: d["tensors"]["w"].update(shape=[10**12]), "do not add up to its shape"),
        (_enlarge, "has 8 bytes of 'w', not 4000000000000"),
        (lambda d: d["grids"][0].update(ranks=[0, 0]), "cells and ranks do not match"),
        (lambda d: d["grids"][0].update(ranks=[1]), "a rank that has no file"),
        (lambda d: d["grids"][0].update(ranks=[-1]), "-1 is not a size"),
        (lambda d: d["files"][0].update(pieces=10**12), "larger than the file"),
        (lambda d: d["tensors"]["w"].update(dtype="load"), "no dtype 'load'"),
        (lambda d: d["entries"]["w"].update(state={"tensor": "v"}), "lacks 'v'"),
        (lambda d: d["entries"]["w"].update(state={"ndarray": ["O", [1], {"tensor": "w"}]}), "dtype 'O'"),
        (lambda d: d["entries"]["w"].update(kind="module"), "no well-formed 'module'"),
        (lambda d: d.update(files=[]), "no ranks"),
        (lambda d: d.pop("files"), "lacks 'files'"),
        (lambda d: d.pop("format"), "not the manifest of a onemesh checkpoint"),
    ],
)
def test_a_manifest_that_is_wrong_despite_its_checksum_is_refused(tmp_path, change, words):
    path = save(tmp_path, {"w": torch.ones(2)})
    rewrite(path, change)
    with pytest.raises(om.CheckpointError, match=words):
        load(path, {"w": None})


def test_the_limits_on_a_manifest_are_refused_quickly(tmp_path):
    path = save(tmp_path, {"text": '"[\\' * 500}) / "manifest.json"
    assert load(tmp_path, {"text": ""}) == {"text": '"[\\' * 500}
    start = time.process_time()
    path.write_bytes(b"[" * 1_000_000)
    with pytest.raises(om.CheckpointError, match="deeper than the limit of 160"):
        load(tmp_path, {})
    path.write_bytes(b"[" + b"[]," * 1_000_000 + b"0]")
    with pytest.raises(om.CheckpointError, match="does not match its checksum"):
        load(tmp_path, {})
    os.truncate(path, 1 << 36)
    with pytest.raises(om.CheckpointError, match=f"over the limit of {256 << 20}"):
        load(tmp_path, {})
    assert time.process_time() - start < 2
    path.unlink()


def test_a_manifest_over_the_limit_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(strict_json, "MAX_BYTES", 2000)
    with pytest.raises(om.CheckpointError, match="over the limit of 2000"):
        save(tmp_path, {"losses": [0.5] * 1000})
    assert _names(tmp_path) == []


def test_resume_finds_none_only_where_there_is_none(tmp_path):
    (tmp_path / "checkpoint-100000").mkdir()
    (tmp_path / "checkpoint-100000" / "trainer_state.json").touch()
    (tmp_path / "manifest.json").write_text("{}")
    assert _resume(tmp_path, {}) is None
    assert _resume(tmp_path / "new", {}) is None
    with pytest.raises(om.NotFoundError, match="there is no checkpoint"):
        load(tmp_path, {})
    with pytest.raises(om.NotFoundError, match="checkpoint-000007 does not exist"):
        _resume(tmp_path / "checkpoint-000007", {})
    torch.save({}, tmp_path / "old.pt")
    with pytest.raises(om.InvalidArgumentError, match="is a pickle"):
        _resume(tmp_path / "old.pt", {})


def test_one_checkpoint_loads_by_its_path_under_any_name(tmp_path):
    first = save(tmp_path, {"step": 1})
    save(tmp_path, {"step": 2})
    assert load(first, {"step": 0}) == load(first.rename(tmp_path / "best"), {"step": 0}) == {"step": 1}


def test_keep_deletes_the_oldest_and_only_files_that_we_wrote(tmp_path):
    root = tmp_path / "run"
    first, second, _ = (save(root, {"step": step}) for step in range(3))
    (root / "log.txt").touch()
    (first / "notes.txt").touch()
    second.symlink_to(second.rename(tmp_path / "elsewhere"))
    for step in range(3, 6):
        save(root, {"step": step}, keep=2)
    assert _names(root) == [f"checkpoint-00000{number}" for number in (1, 2, 5, 6)] + ["log.txt"]
    assert _names(first) == ["notes.txt"]
    assert load(tmp_path / "elsewhere", {"step": 0}) == {"step": 1}


def test_a_checkpoint_that_resume_found_damaged_stays_and_does_not_count_as_kept(tmp_path):
    checkpoints, state = Checkpoints(), {"w": torch.ones(1)}
    whole = save(tmp_path, state)
    flip(save(tmp_path, state) / DATA, -1)
    with pytest.warns(om.CheckpointWarning):
        checkpoints.resume(world(), tmp_path, state)
    checkpoints.save(world(), tmp_path, state, {}, keep=2)
    assert whole.exists()
    save(tmp_path, state, keep=1)
    assert _names(tmp_path) == ["checkpoint-000002", "checkpoint-000004"]
