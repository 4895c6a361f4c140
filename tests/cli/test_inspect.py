import json

import pytest
import torch
from click.testing import CliRunner
from state.checkpoint.support import Net, flip, save, world

import onemesh as om
from onemesh.cli.inspect import command
from onemesh.state.checkpoint import save_weights
from onemesh.state.checkpoint.summary import describe


def _inspect(*args):
    # click keeps the help option of the first context that a command has had.
    options = {"catch_exceptions": False, "help_option_names": ["-h", "--help"]}
    result = CliRunner().invoke(command, list(map(str, args)), **options)
    return result.exit_code, [" ".join(line.split()) for line in result.output.splitlines()]


def test_the_table_shows_each_checkpoint_and_what_the_newest_holds(tmp_path):
    for step in (1, 2):
        save(tmp_path, {"model": Net(), "step": step, "[bold]\x1b[2J": "[/red]", "hf_token": "made-up"})
    code, lines = _inspect(tmp_path, "--tensors")
    assert code == 0
    assert [line.split()[0] for line in lines if line.endswith("complete")] == [
        "checkpoint-000002",
        "checkpoint-000001",
    ]
    assert "model Net 8 1.4 kB float64" in lines
    assert "step int 2" in lines
    assert "hf_token str '***'" in lines
    assert r"[bold]\x1b[2J str '[/red]'" in lines
    assert "model/body.0.weight float64 (11, 5) 440 bytes 1" in lines


def test_verify_names_a_flipped_byte_and_a_missing_file_shows_without_it(tmp_path):
    older, newer = (save(tmp_path, {"w": torch.ones(3)}) for _ in range(2))
    assert _inspect(tmp_path, "--verify")[0] == 0
    data = older / "rank-0.safetensors"
    flip(data, data.read_bytes().index(torch.ones(3).numpy().tobytes()))
    assert _inspect(tmp_path)[0] == 0
    code, lines = _inspect(tmp_path, "--verify")
    assert (code, lines[-1]) == (1, f"{older}/rank-0.safetensors does not match its checksum in 'w'")
    (newer / "manifest.json").unlink()
    code, lines = _inspect(newer)
    assert (code, lines[-1]) == (1, f"{newer}/manifest.json is missing")
    file = tmp_path / "report.json"
    assert _inspect(newer, "--json", file) == (code, lines)
    report = json.loads(file.read_text())
    assert (report["command"], report["exit_code"], report["findings"][0]["kind"]) == (
        "inspect",
        1,
        "damaged",
    )
    assert report["report"].endswith("manifest.json is missing")


def test_weights_are_listed_and_a_missing_path_is_an_error(tmp_path):
    save_weights(world(), Net(), tmp_path)
    for path in (tmp_path, tmp_path / "model.safetensors"):
        code, lines = _inspect(path)
        assert code == 0
        assert "embed.weight float64 (7, 5) 280 bytes 1" in lines
    with pytest.raises(om.NotFoundError, match="does not exist"):
        _inspect(tmp_path / "nothing")


def test_a_path_that_cannot_be_looked_at_gets_a_clear_error(tmp_path):
    with pytest.raises(om.CheckpointError, match="cannot read"):
        describe(tmp_path / ("x" * 300), check_bytes=False, list_tensors=False)
