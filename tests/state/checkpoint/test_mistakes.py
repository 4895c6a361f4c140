"""Saves and loads that would go wrong without a word."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
from state.checkpoint.support import Net, load, rewrite, same, save, shard, weights
from torch import nn

import onemesh as om
from onemesh.state.checkpoint.summary import describe


def _with_frozen_body(seed):
    model = Net(seed)
    model.body.requires_grad_(False)
    return model


def test_a_weight_that_was_left_out_and_trains_now_must_have_its_saved_values(tmp_path):
    path = save(tmp_path, {"model": _with_frozen_body(1)}, trainable_only=True)
    model = Net(2)
    with pytest.raises(om.CheckpointError, match=r"'model/body\.0\.weight'.*trainable here"):
        load(tmp_path, {"model": model})
    same(weights(model), weights(Net(2)))
    model.body.load_state_dict(Net(1).body.state_dict())
    same(weights(load(tmp_path, {"model": model})["model"]), weights(Net(1)))
    rewrite(path, lambda document: document["entries"]["model"].pop("fingerprints"))
    with pytest.warns(om.CheckpointWarning, match="trainable here and were not loaded"):
        load(tmp_path, {"model": Net(2)})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128, torch.uint8])
def test_one_changed_element_of_a_frozen_weight_is_noticed_in_any_dtype(tmp_path, dtype):
    values = {"matrix": torch.arange(12).view(3, 4).to(dtype).T, "scalar": torch.tensor(1).to(dtype)}
    model = nn.ParameterDict({key: nn.Parameter(value, False) for key, value in values.items()})
    save(tmp_path, {"model": model}, trainable_only=True)
    model["matrix"][2, 1] += 1
    with pytest.warns(om.CheckpointWarning, match="leaves out 'model/matrix', whose"):
        load(tmp_path, {"model": model})


def test_a_resume_on_another_base_is_refused_and_a_load_can_go_on(tmp_path):
    with om.Run(device="cpu") as run:
        run.save(tmp_path, {"model": _with_frozen_body(1)}, trainable_only=True)
        state = {"model": _with_frozen_body(2)}
        with pytest.raises(om.CheckpointError, match=r"(?s)leaves out 'model/body.*run_state=True"):
            run.resume(tmp_path, state)
        same(weights(state["model"]), weights(Net(2)))
        with pytest.warns(om.CheckpointWarning, match="leaves out"):
            run.load(tmp_path, state, run_state=True)
        run.save(tmp_path, state, trainable_only=True)
        assert run.resume(tmp_path, state)
        same(weights(state["model"].gate), weights(Net(1).gate))


def test_the_same_base_is_known_in_any_layout(tmp_path):
    def said(model):
        with warnings.catch_warnings(record=True) as caught:
            load(tmp_path, {"model": model})
        return sum("leaves out" in str(each.message) for each in caught)

    def main():
        save(tmp_path, {"model": shard(_with_frozen_body(1))}, trainable_only=True)
        return (
            said(_with_frozen_body(1)),
            said(shard(_with_frozen_body(1))),
            said(shard(_with_frozen_body(2))),
        )

    assert om.launch(main, 3)[0] == (0, 0, 1)
    assert (said(_with_frozen_body(1)), said(_with_frozen_body(2))) == (0, 1)


def test_a_model_that_holds_its_averages_can_only_be_exported(tmp_path):
    with om.Run(device="cpu") as run:
        model = Net(1)
        ema = om.EMA(model)
        model.load_state_dict(Net(2).state_dict())
        run.save(tmp_path / "ckpt", {"model": model})
        with ema.applied():
            run.save_weights(model, tmp_path / "averaged")
            run.save(tmp_path / "other", {"model": Net(3), "ema": ema})
            for call in (
                lambda: run.save(tmp_path / "ckpt", {"model": model, "ema": ema}),
                lambda: run.save(tmp_path / "ckpt", {"parts": [model.body]}),
                lambda: run.save(tmp_path / "ckpt", {"weights": model.state_dict()}),
                lambda: run.resume(tmp_path / "ckpt", {"model": model}),
                lambda: run.load(tmp_path / "ckpt", {"model": model}),
                lambda: run.load_weights(model, tmp_path / "averaged"),
                lambda: ema.copy_to(model),
            ):
                with pytest.raises(om.InvalidArgumentError, match=r"inside `ema\.applied"):
                    call()
        assert run.save(tmp_path / "ckpt", {"model": model}).name == "checkpoint-000002"
        run.load_weights(model, tmp_path / "averaged")
        same(weights(model), weights(Net(1)))


def test_an_ema_that_has_not_begun_starts_from_the_weights_that_are_loaded(tmp_path):
    def averages(ema):
        return dict(ema.state_dict()["averages"])

    with om.Run(device="cpu") as run:
        run.save_weights(Net(1), tmp_path / "w")
        run.save(tmp_path / "ckpt", {"model": Net(2), "ema": om.EMA(Net(3))})
        model, other = Net(4), om.EMA(Net(5))
        new, restored, begun = (om.EMA(model) for _ in range(3))
        begun.update()
        run.load_weights(model, tmp_path / "w")
        same(averages(new), weights(Net(1)))
        run.load(tmp_path / "ckpt", {"model": model, "ema": restored})
        same(
            [averages(each) for each in (new, restored, begun, other)],
            [weights(Net(n)) for n in (2, 3, 4, 5)],
        )


def test_a_load_leaves_the_seed_and_the_random_state_alone_unless_asked(tmp_path):
    def draw(seed, **options):
        with om.Run(seed=seed, device="cpu") as run:
            if options.pop("loads", True):
                run.load(tmp_path, {"step": 0}, **options)
            (noise,) = [torch.rand_like(x).item() for x in run.loader(torch.zeros(1), 1)]
            return noise, torch.rand(1).item(), random.random(), np.random.rand()

    with om.Run(seed=0, device="cpu") as run:
        run.save(tmp_path, {"step": 1})
    assert draw(1) == draw(1, loads=False) != draw(2)
    assert draw(1, run_state=True) == draw(0, loads=False)


def test_a_folder_that_holds_something_else_than_numbered_checkpoints_says_what(tmp_path):
    with om.Run(device="cpu") as run:
        run.save(tmp_path / "parent" / "best", {"step": 1})
        path = run.save(tmp_path / "renamed", {"step": 1})
        path.rename(path.with_name("epoch-3"))
        run.save_weights(Net(), tmp_path / "weights")
        for name, words in (("parent", "'best'"), ("renamed", "'epoch-3'"), ("weights", "load_weights")):
            with pytest.warns(om.CheckpointWarning, match=f"nothing was resumed.*{words}"):
                assert not run.resume(tmp_path / name, {"step": 0})
            with pytest.raises(om.NotFoundError, match=words):
                run.load(tmp_path / name, {"step": 0})
        (tmp_path / "fresh" / "logs").mkdir(parents=True)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert not run.resume(tmp_path / "fresh", {"step": 0})
    with pytest.raises(om.NotFoundError, match="subfolder 'best'"):
        describe(tmp_path / "parent", check_bytes=False, list_tensors=False)


def test_a_copy_of_sharded_weights_comes_back_in_the_layout_of_a_live_copy(tmp_path):
    def main():
        save(tmp_path, {"best": copy.deepcopy(shard(Net(1)).state_dict())})
        model = shard(Net(2))
        model.load_state_dict(load(tmp_path, {"best": copy.deepcopy(model.state_dict())})["best"])
        return weights(model)

    same(om.launch(main, 2), [weights(Net(1))] * 2)


def test_a_scheduler_that_the_state_lacks_is_named_before_the_first_save_and_both_cures_work(tmp_path):
    def rates(folder, steps, cure):
        with om.Run(device="cpu") as run:
            opt = torch.optim.SGD(nn.Linear(1, 1).parameters(), 1.0)
            state, found = {"opt": opt}, []
            schedule = cure != "late" and torch.optim.lr_scheduler.LambdaLR(opt, lambda step: step + 1)
            run.resume(tmp_path / folder, state | ({"schedule": schedule} if cure == "member" else {}))
            if cure == "late":
                done = round(opt.param_groups[0]["lr"]) - 1
                schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: step + 1, done - 1)
            for _ in range(steps):
                opt.step()
                schedule.step()
                found += schedule.get_last_lr()
            run.save(tmp_path / folder, state | ({"schedule": schedule} if cure == "member" else {}))
        return found

    with pytest.warns(om.CheckpointWarning, match="'opt' has a learning-rate scheduler"):
        rates("none", 2, None)
    with warnings.catch_warnings():
        warnings.simplefilter("error", om.CheckpointWarning)
        for cure in "member", "late":
            assert rates(cure, 2, cure) + rates(cure, 2, cure) == [2, 3, 4, 5]
