"""No rank unpickles what is not signed with its secret, and ranks without one send plain data."""

import argparse
import collections
import dataclasses
import datetime
import enum
import json
import os
import pickle
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import error_of

import onemesh as om
from onemesh.job.comm import plain_data, secret, tree, wire


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    corners: tuple
    label: str = "cat"


class Colour(enum.Enum):
    RED = 1


Pair = collections.namedtuple("Pair", "left right")


class Marker:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**80, -0.5, float("inf"), 1j, "\udc80\n", b"\n\0", bytearray(b"x"), ["list"]],
        {(1, 2): {3}, "b": frozenset([range(1, 9, 2)]), None: slice(None, 2)},
        collections.OrderedDict(a=collections.Counter("aab"), b=collections.defaultdict(list, c=[1])),
        (torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1"), Path("a/b"), datetime.date(2020, 1, 2)),
        (Box((1, 2)), Pair(1, Colour.RED), argparse.Namespace(lr=0.1), om.PerRow([1, "a"]), tuple, Pair),
        (np.float32(1.5), np.bool_(True), np.str_("a")),
    ],
)
def test_plain_data_comes_back_with_its_types(value):
    assert repr(plain_data.loads(plain_data.dumps(value))) == repr(value)


def test_an_sbp_comes_back_as_the_same_object():
    sbps = [om.sbp.broadcast, om.sbp.split(1)]
    assert list(map(id, plain_data.loads(plain_data.dumps(sbps)))) == list(map(id, sbps))


def test_tensors_arrays_and_exceptions_come_back():
    tensors = [torch.arange(6).view(2, 3).T, torch.ones(0, 2), torch.tensor(True), torch.ones(2).bfloat16()]
    tensors += [torch.nn.Parameter(torch.ones(2)), torch.ones(2, dtype=torch.cfloat).conj()]
    errors = [om.NotFoundError("no file", hint="look"), OSError(2, "gone", "a.txt"), KeyError(threading.Lock)]
    back, array, raised = plain_data.loads(plain_data.dumps([tensors, np.eye(2, 3).T, errors]))
    torch.testing.assert_close(back, tensors)
    assert [(type(x), x.requires_grad) for x in back] == [(type(x), x.requires_grad) for x in tensors]
    assert array.tolist() == np.eye(2, 3).T.tolist() and array.flags.writeable
    assert list(map(type, raised)) == list(map(type, errors))
    assert list(map(str, raised[:2])) == list(map(str, errors[:2]))


@pytest.mark.parametrize(
    "node",
    [
        ["class", "os", "mkdir"],
        ["class", "threading", "Thread"],
        ["record", "threading", "Thread", None, ["dict"]],
        ["record", "onemesh.job.launcher.script", "Path", None, ["dict"]],
        ["record", "not_imported", "Box", None, ["dict"]],
        ["interned", "onemesh.global_tensor.sbp", "Sbp", "parse", 1, 1, 1],
        ["array", 0, "O", ["tuple", 1], True],
        [],
    ],
)
def test_plain_data_names_no_function_and_no_class_that_does_more_than_hold_values(node):
    message = json.dumps([node, [8]]).encode() + b"\n" + bytes(8)
    assert "is no plain data" in error_of(lambda: plain_data.loads(message))


def test_a_pickle_that_is_not_signed_is_not_read(tmp_path):
    def case(run, signed):
        job = run._step.mesh.job
        assert job.exchange(Box((run.rank,)), "test") == [Box((0,)), Box((1,))]
        if signed:
            assert job.exchange(threading.Thread, "test") == [threading.Thread] * 2
        else:
            assert secret.VARIABLE in error_of(lambda: job.exchange(threading.Thread, "test"))
        for start in (b"", bytes(32)):
            if run.rank:
                message = start + pickle.dumps(Marker(tmp_path / "ran"))
                tree.Channel(job.host, job.open("test")).send([(0, message)])
            else:
                assert ("not signed" if signed else "no plain data") in error_of(
                    lambda: job.collect(0, "test")
                )

    def main():
        run = om.Run(device="cpu")
        case(run, signed=True)

        def agree():
            wire.agree(lambda mark: run._step.mesh.job.exchange(mark, "test"))

        os.environ[secret.VARIABLE] = str(run.rank) * 32
        assert f"not set, on rank {1 - run.rank}" in error_of(agree)
        del os.environ[secret.VARIABLE]
        for home, signed in (("shared", True), (f"own {run.rank}", False)):
            os.environ["HOME"] = str(tmp_path / home)
            agree()
            case(run, signed)
        sys.addaudithook(lambda event, _: event == "pickle.find_class" and (tmp_path / "ran").touch())
        assert (run.sum(run.rank + 1), run.gather(torch.ones(run.rank + 1)).tolist()) == (3, [1, 1, 1])
        assert run.broadcast(Box((torch.tensor(run.rank + 1),))) == Box((1,))
        assert run.gather(om.PerRow([Box((torch.tensor(run.rank),))])) == [Box((0,)), Box((1,))]
        with pytest.raises(KeyError, match="row"), run.together():
            {"row": 0}["row"] if run.rank else {}["row"]
        state = {"model": run.model(torch.nn.Linear(2, 3), shard=True)}
        for x in run.loader(torch.ones(3, 2), 2):
            run.backward(state["model"](x).mean())
        run.save(tmp_path / "ckpt", state)
        assert run.resume(tmp_path / "ckpt", state)

    om.launch(main, 2)
    assert not (tmp_path / "ran").exists()


def test_the_stored_secret_is_private_or_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    first, path = secret.stored(), tmp_path / ".cache/onemesh/secret"
    assert (len(first), secret.stored(), os.listdir(path.parent)) == (64, first, ["secret"])
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o644)
    assert secret.stored() is None
    monkeypatch.setenv("HOME", str(path))  # nothing can be made under a file
    assert secret.stored() is None
