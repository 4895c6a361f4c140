"""What a step keeps of its batch is stored whole, and comes back plain on any number of ranks."""

import copy
import json
from collections import deque

import pytest
import torch
from ranks import distance, float64
from safetensors.torch import load_file
from torch import nn

import onemesh as om
from onemesh.tensor.sharded import is_sharded


class Remembering(nn.Module):
    """Its buffers come of the batch: an EMA codebook, a queue, running statistics, and its last input."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        for name, shape in {"codes": (4, 3), "queue": (8, 3), "mean": (3,), "last": (4, 3)}.items():
            self.register_buffer(name, torch.randn(shape))

    def forward(self, x):
        y = self.layers(x + self.last)
        nearest = torch.cdist(y, self.codes).argmin(1)
        loss = (y - self.codes[nearest]).square().mean() + (y @ self.queue.clone().T).logsumexp(1).mean()
        with torch.no_grad():
            self.codes.mul_(0.9).index_add_(0, nearest, y, alpha=0.1)
            self.queue[4:], self.queue[:4] = self.queue[:4].clone(), y
            self.mean.lerp_(y.mean(0), 0.1)
            self.last = y.detach()
        return y, loss


def _train(folder, steps, shard):
    with float64(), om.Run(device="cpu") as run:
        model = run.model(Remembering(), shard=shard)
        opt, ema = torch.optim.SGD(model.parameters(), 0.1), om.EMA(model, 0.5)
        data, log = run.loader(torch.randn(12, 3), 4), run.logger(folder)
        state = {"model": model, "opt": opt, "ema": ema, "data": data, "log": log}
        state |= {"hidden": torch.zeros(4, 3), "keys": deque(maxlen=2), "cached": None}
        if run.resume(folder / "ckpt", state):
            loaded = [state["hidden"], *state["keys"], *state["cached"].values(), model.last]
            assert {type(x) for x in loaded} == {torch.Tensor}
        for step, x in data.steps(steps):
            opt.zero_grad()
            y, loss = model(x + state["hidden"] + sum(state["keys"]))
            loss.backward()
            opt.step()
            ema.update()
            state["hidden"] = y.detach().tanh()
            state["keys"].append(y.detach() / 10)
            state["cached"] = {"x": x, "row": x[3], "few": x[x[:, 0] > 1], "unused": torch.ones(len(x), 2)}
            log(step, loss=loss, first=y[:1, 0])
        assert is_sharded(model.last) == is_sharded(state["hidden"]) == (run.world_size > 1)
        kept = copy.deepcopy([state["hidden"], model.last, list(state["keys"]), state["cached"]])
        run.save(folder / "ckpt", state, wait=False)
        hidden = state["hidden"].zero_()
        model.last.zero_()
        run.load(folder / "ckpt", state)
        assert state["hidden"] is hidden and torch.equal(hidden, kept[0]) and torch.equal(model.last, kept[1])
        run.save_weights(run.model(model, shard=shard), folder / "weights.safetensors")
        with ema.applied():
            run.save_weights(model, folder / "average.safetensors")
        assert torch.equal(model.last, kept[1])
        torch.save(kept, folder / f"kept-{run.rank}.pt")
        return [model.codes, model.queue, model.mean, model.layers[1].running_var]


def _files(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {
        "log": torch.tensor([[line["loss"], line["first"]] for line in lines], dtype=torch.float64),
        "torch.save": torch.load(folder / "kept-0.pt", weights_only=True),
        "weights": sorted(load_file(folder / "weights.safetensors").items()),
        "average": sorted(load_file(folder / "average.safetensors").items()),
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    one, many = map(tmp_path_factory.mktemp, ("one", "many"))
    expected = _train(one, 5, False)
    om.launch(_train, 3, many, 2, True)
    return _files(one), expected, om.launch(_train, 2, many, 5, False), _files(many)


def test_buffers_that_a_forward_updates_stay_equal_and_exact(runs):
    _, expected, (first, second), _ = runs
    assert distance(first, expected) < 1e-9 and distance(first, second) == 0


@pytest.mark.parametrize("kind", ["log", "torch.save", "weights", "average"])
def test_files_are_those_of_one_device(runs, kind):
    expected, _, _, found = runs
    assert distance(found[kind], expected[kind]) < 1e-9
