"""A logger's `config`: valid JSON for any, without its secrets, and with all the rest."""

import collections
import dataclasses
import enum
import functools
import json
import pathlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from ranks import warnings_of

import onemesh as om
from onemesh.state.logs import config as configs

S = "made-up-1"


def shown(config):
    return configs.Config(config).values


def strictly(path):
    def refuse(constant):
        raise ValueError(constant)

    return json.loads(path.read_text(), parse_constant=refuse)


SECRET_NAMES = """
token TOKEN hub_token hfToken HFTOKEN use_auth_token token_github token2 bot-token api_tokens my_custom_token
password dbPassword db.passwd PWD db_pass passphrase secret clientSecret SECRET_KEY secrets api_key apiKey
APIKey x-api-key apikey wandb_key aws_access_key_id aws_secret_access_key private_key account_key credentials
auth Authorization cookie connection_string sas_token slack_webhook
"""

HARMLESS = json.loads("""{
"max_tokens": 9, "maxNewTokens": 9, "pad_token": "<pad>", "eos_token": "###", "pad_token_id": 0,
"tokenizer": "gpt2", "tokenizer_name": "gpt2", "hf_tokenizer": "gpt2", "special_tokens": ["a", "b"],
"token_dropout": 0.1, "token_pooling": "attention", "loss_per_token": 1.5, "user_token": "<|user|>",
"author": "me", "text_key": "caption", "key": "val/top1_accuracy", "key_dim": 64, "pass_at_k": 5,
"use_auth_token": true, "token": null, "password_file": "/run/pw", "bypass": "yes", "two_pass": 1,
"url": "https://host:8080/a@v1?split=train", "data": "abfs://box@account/a", "mail": "me@host.org",
"image": "torch:2@sha256:ab", "repo": "ssh://git@host/a", "command": "a --max-tokens 5 --pad_token=x",
"text": "Config(max_tokens=5, pad_token='<pad>', token=None)", "columns": ["token", "label"]
}""")


def test_a_secret_is_hidden_under_any_spelling_and_at_any_depth():
    Pair = collections.namedtuple("Pair", "user password")
    Held = dataclasses.make_dataclass("Held", ["inner"])
    for name in SECRET_NAMES.split():
        assert shown({name: "abc"}) == {name: "***"}
        assert shown(Held([SimpleNamespace(a={name: S})])) == {"inner": [{"a": {name: "***"}}]}
        assert "abc" not in str(shown({"a": f"Thing(a=1, {name}='abc')", "b": f"run --{name} abc"}))
    assert shown({"db": Pair("me", 1234)}) == {"db": {"user": "me", "password": "***"}}


def test_a_secret_is_known_by_the_name_of_its_dict_too():
    given = {"tokens": {"hf": "one", "pad": "<pad>"}, "wandb": {"key": "two"}, "get": "curl -u me:three x"}
    assert configs.Config(given).values == {
        "tokens": {"hf": "***", "pad": "<pad>"},
        "wandb": {"key": "***"},
        "get": "curl -u me:*** x",
    }


def test_what_is_no_secret_stays():
    assert shown(HARMLESS) == HARMLESS


class Client:
    def __init__(self, token):
        self.session = SimpleNamespace(token=token)

    def __repr__(self):
        return f"Client({self.session.token})"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (f"postgres://me:{S}@db:5432/rows", "postgres://me:***@db:5432/rows"),
        (f"redis://:a/b@{S}#@db", "redis://:***@db"),
        (f"https://{S}@host/a.git", "https://***@host/a.git"),
        (pathlib.Path(f"ftp://me:{S}@host/a"), "ftp:/me:***@host/a"),
        (f"me:{S}@tcp(db)/rows", "me:***@tcp(db)/rows"),
        (f"https://h/a?X-Amz-Signature={S}&part=1", "https://h/a?X-Amz-Signature=***&part=1"),
        (f"https://h/a?sv=1&sig={S}&key={S}2", "https://h/a?sv=1&sig=***&key=***"),
        (f"AccountName=a;AccountKey={S}==;Suffix=b", "AccountName=a;AccountKey=***;Suffix=b"),
        (f"host=db password={S} port=1", "host=db password=*** port=1"),
        (f'{{"api_key": "a\\"{S}", "n": 1}}', '{"api_key": "***", "n": 1}'),
        (f"Authorization: Basic {S}\nAccept: all", "Authorization: ***\nAccept: all"),
        (f"Db(credentials=Pair(a='me', b='{S}'))", "Db(credentials=***"),
        (functools.partial(int, token=S), "functools.partial(<class 'int'>, token='***')"),
        (Client("abc"), "Client(***)"),
        (f"password={S}".encode(), "password=***"),
        (["--token", S, "--rate", "1"], ["--token", "***", "--rate", "1"]),
        ([("X-Api-Key", S)], [["X-Api-Key", "***"]]),
        ({"name": "HF_TOKEN", "value": S}, {"name": "HF_TOKEN", "value": "***"}),
        ({f"ftp://me:{S}@host": 1}, {"ftp://me:***@host": 1}),
        ({"note": f"with {S}", "token": S}, {"note": "with ***", "token": "***"}),
        ({"some_key": S, "b": f"token_b={S}2"}, {"some_key": "***", "b": "token_b=***"}),
        ("hf_" + "a1" * 17, "***"),
    ],
    ids=lambda value: "",
)
def test_a_secret_within_a_value_is_hidden(value, expected):
    assert shown({"a": value}) == {"a": expected}


def test_omegaconf_resolves_no_secret_into_the_file(monkeypatch):
    monkeypatch.setenv("MADE_UP_TOKEN", S)
    config = OmegaConf.create({"who": "${oc.env:MADE_UP_TOKEN}", "rate": 1, "same": "${rate}", "open": "???"})
    assert shown(config) == {"who": "***", "rate": 1, "same": 1, "open": "<MissingMandatoryValue>"}


def test_a_tracker_that_fails_shows_no_secret(tmp_path):
    def send(step, values, to):
        raise ConnectionError(f"{to} is away")

    with om.Run(device="cpu") as run:
        log = run.logger(tmp_path, to=functools.partial(send, to=S), config={"token": S})
        (said,) = warnings_of(lambda: log(0), UserWarning)
    assert "*** is away" in said and S not in said


class Broken:
    def __str__(self):
        raise RuntimeError


def test_the_file_is_valid_json_for_any_config(tmp_path, monkeypatch):
    monkeypatch.setattr(configs, "_MOST", 200)
    deep, loop = functools.reduce(lambda inner, _: [inner], range(5000), []), {}
    loop["self"] = loop
    pairs = {
        "floats": ([float("nan"), -np.inf, np.float32("inf")], ["NaN", "-Infinity", "Infinity"]),
        "keys": ({(1, 2): 0, 1: 1, "1": 2, None: 3}, {"[1, 2]": 0, "1": 1, "1 (2)": 2, "null": 3}),
        "objects": ([torch.float16, np.int64(3), {2, 1}, Broken()], ["torch.float16", 3, [1, 2], "<Broken>"]),
        "enums": ([enum.Enum("A", {"b": "c"}, type=str).b, enum.Enum("A", "b").b], ["c", "A.b"]),
        "large": ([range(10**12), 2**20000], ["range(0, 1000000000000)", hex(2**20000)]),
        "bytes": (["\udcff", b"\xff"], ["\\udcff", "\\xff"]),
        "loop": (loop, {"self": "..."}),
    }
    with om.Run(device="cpu") as run:
        run.logger(tmp_path, config={k: v for k, (v, _) in pairs.items()} | {"deep": deep, "long": [0] * 999})
    found = strictly(tmp_path / "config.json")
    assert str(found.pop("deep")) == "[" * 31 + "'...'" + "]" * 31
    assert found.pop("long")[-2:] == [0, "..."]
    assert found == {name: expected for name, (_, expected) in pairs.items()}


LEAVES = st.none() | st.floats() | st.integers() | st.binary() | st.text("token=:/@?'\"\\ -a1&(\n")


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.dictionaries(LEAVES, st.recursive(LEAVES, st.lists, max_leaves=5), max_size=4))
def test_any_config_keeps_as_many_keys(config):
    assert len(json.loads(json.dumps(shown(config), allow_nan=False))) == len(config)


def test_no_config_is_lost_to_a_second_logger_or_a_later_job(tmp_path):
    for jobs in ([{"a": 1}, {"b": 2}], [{"a": 3}], [{"a": 3}]):
        with om.Run(device="cpu") as run:
            for config in jobs:
                run.logger(tmp_path, config=config)
    found = {path.name: strictly(path) for path in tmp_path.glob("*config*")}
    assert found == {"config.json": {"a": 3}, "config.1.json": {"a": 1, "b": 2}}
