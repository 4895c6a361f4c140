"""All that 0.1.0 offered is still there. Additions pass; interface.json is never edited to fit the code."""

import json
from pathlib import Path

import pytest
import torch
from jobs import Job
from ranks import on_ranks
from released import surface

import onemesh as om
from onemesh.job import environment

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())


def broken_calls(old, new):
    """Why a call that fitted the parameters `old` could fail, or mean something else, with `new`."""
    positional = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")
    required = {name for name, _, default in old if default is None}  # such a one may gain a default
    new = [[name, kind, None if name in required else default] for name, kind, default in new]
    was, now = ([p for p in each if p[1] in positional] for each in (old, new))
    if now[: len(was)] != was:
        yield f"the positional parameters were {was}, and are {now}"
    yield from (f"{p} is gone or changed" for p in old if p not in new)
    for name, kind, default in new:
        if default is None and not kind.startswith("VAR") and name not in [p[0] for p in old]:
            yield f"{name} is new and has no default"


def changes(path, old):
    try:
        new = surface.describe(path)
    except (AttributeError, ImportError) as error:
        yield str(error)
        return
    for fact, value in old.items():
        if fact == "parameters":
            yield from broken_calls(value, new.get(fact, []))
        elif fact == "bases":
            yield from (f"no longer derives from {base}" for base in value if base not in new.get(fact, []))
        elif new.get(fact) != value:
            yield f"{fact} was {value!r}, and is {new.get(fact)!r}"


def test_names_keep_their_parameters_values_and_bases():
    assert [f"{path}: {why}" for path, old in RELEASED["names"].items() for why in changes(path, old)] == []


def test_objects_keep_their_attributes():
    [(_, found)] = on_ranks(1, surface.attributes)
    lost = [
        f"{kind}.{n}" for kind, names in RELEASED["attributes"].items() for n in names if n not in found[kind]
    ]
    assert lost == []


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_options(command):
    old, new = RELEASED["commands"][command], surface.commands()[command]
    if "--json" in old:  # its file has become optional. The next test runs the released forms
        old = old | {"--json": old["--json"] | {"is_flag": False, "type": "file"}}
    assert {name: new.get(name) for name in old} == old
    assert [name for name, facts in new.items() if facts["required"] and name not in old] == []


@pytest.mark.parametrize("line", RELEASED["behaviour"])
def test_a_command_keeps_its_exit_status_keys_and_variables(line, tmp_path):
    def execute(args, env):
        with Job(tmp_path, *args, env=env) as job:
            return job.wait().code, job.out, job.err

    old, new = RELEASED["behaviour"][line], surface.behaviour(line, tmp_path, execute)
    if "keys" in old:
        new["keys"] = [key for key in new["keys"] if key in old["keys"]]
        new["values"] = {key: value for key, value in new["values"].items() if key in old["values"]}
    assert new == old


@pytest.mark.parametrize("line", RELEASED["launchers"])
def test_a_launchers_variables_give_the_same_place(line):
    assert surface.place(environment, line) == RELEASED["launchers"][line]


@pytest.mark.parametrize("virtual_gpus", [3], indirect=True)
def test_the_fixture_takes_a_parameter(virtual_gpus):
    assert torch.cuda.device_count() == 3


def test_the_fixture_gives_two_gpus_until_it_is_called(virtual_gpus):
    assert torch.cuda.device_count() == 2
    assert isinstance(virtual_gpus(4), om.testing.VirtualGpus)
    assert torch.cuda.device_count() == 4
