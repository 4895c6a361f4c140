"""A draw's numbers depend on its place in the code, and on nothing that an editor changes."""

import runpy
import warnings

import torch
from onemesh.step.rows import follower, rules
from ranks import warnings_of

import onemesh as om

TIGHT = """
import torch
def noisy(x):
    return x*0.5 + torch.randn(x.shape[0],4) + torch.randn(x.shape[0],4), torch.nn.functional.dropout(x)
"""
LOOSE = """
\"\"\"Formatted, renamed, and with a line more.\"\"\"

import torch as th


def with_noise(rows):
    print("drawing", len(rows))
    return (
        rows * 0.5
        + th.randn(
            rows.shape[0],
            4,
        )
        + th.randn(rows.shape[0], 4),
        th.nn.functional.dropout(rows),
    )


noisy = with_noise
"""


def drawn(path, source):
    path.write_text(source)
    with om.Run(device="cpu") as run:
        return runpy.run_path(str(path))["noisy"](run.split(torch.ones(3, 4)))


def test_numbers_survive_reformatting_and_renaming(tmp_path):
    tight, loose = drawn(tmp_path / "tight.py", TIGHT), drawn(tmp_path / "loose.py", LOOSE)
    assert all(map(torch.equal, tight, loose))


def test_numbers_do_not_depend_on_the_version_of_python(tmp_path):
    assert drawn(tmp_path / "tight.py", TIGHT)[1].int().tolist() == [[0, 2, 0, 0], [0, 0, 0, 2], [0, 0, 2, 2]]


def test_a_draw_that_is_skipped_shifts_no_other_on_its_line():
    def last(skips):
        with om.Run(device="cpu") as run:
            x = run.split(torch.ones(3, 4))
            return [skips or torch.rand_like(x), torch.rand_like(x)][1]

    assert torch.equal(last(True), last(False))


def late(transposes):
    with om.Run(device="cpu") as run:
        for step, x in enumerate(run.loader(torch.ones(24, 2), 4)):
            for part in run.microbatches(x, 2):
                if step >= 4:
                    torch.nn.functional.dropout(part.T if transposes else part)


def test_a_place_that_first_draws_in_a_step_that_is_not_followed_is_checked_in_the_next():
    assert warnings_of(lambda: late(False)) == []
    assert ["too late" in text for text in warnings_of(lambda: late(True))] == [True]


def test_most_steps_are_not_followed():
    with om.Run(device="cpu") as run:
        followed = [
            step for step, _ in enumerate(run.loader(torch.ones(41), 2), 1) if run._following.watching
        ]
    assert followed == [1, 2, 4, 8, 16, 21]


def test_an_operator_that_trips_the_rules_ends_no_job_and_the_next_draw_warns(monkeypatch):
    def steps():
        for x in run.microbatches(run.split(torch.ones(4, 2)), 2):
            torch.nn.functional.dropout(x.repeat(1, 3).flatten()[1:].cos())

    monkeypatch.setattr(follower, "STRICT", False)
    monkeypatch.setattr(rules, "move", lambda *_: [].missing)
    with om.Run(device="cpu") as run:
        assert ["cannot tell" in text for text in warnings_of(steps)] == [True]


def test_nested_tensors_pass_through_a_followed_step():
    layer = torch.nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 1).eval()
    padding = torch.arange(3) > torch.arange(2)[:, None]
    with torch.inference_mode(), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that nested tensors are a prototype
        expected = encoder(x := torch.randn(2, 3, 4), src_key_padding_mask=padding)
        with om.Run(device="cpu") as run:
            assert torch.equal(encoder(run.split(x), src_key_padding_mask=padding), expected)
