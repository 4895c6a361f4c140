"""What releases pickled still opens, and a model that is pickled now needs no onemesh."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import onemesh as om

SAMPLES = Path(__file__).with_name("pickles")
X = torch.ones(1, 2)
IN_FP32, IN_BF16 = (2 * torch.tensor(1 / 3).to(dtype).item() for dtype in (torch.float32, torch.bfloat16))


def sample(name):
    return pickle.loads((SAMPLES / f"{name}.pkl").read_bytes())


def released_model():
    return torch.load(SAMPLES / "model.pt", weights_only=False)


def placed(run):
    model = run.model(torch.nn.Linear(2, 2))
    torch.nn.init.constant_(model.weight, 1 / 3)
    torch.nn.init.zeros_(model.bias)
    return model


def saved(model):
    torch.save(model, file := io.BytesIO())
    return file.getvalue()


def answer(model):
    out = model(X)
    assert out.dtype == torch.float32
    return out[0, 0].item()


def python(code, *args):
    done = subprocess.run([sys.executable, "-c", code, *map(str, args)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def run():
    with om.Run(device="cpu", precision="bf16") as run:
        yield run


def test_a_released_model_runs_without_a_run():
    assert answer(released_model()) == IN_FP32


def test_a_released_model_follows_a_run_and_can_be_placed_again(run):
    model = released_model()
    assert answer(model) == IN_BF16
    assert answer(run.model(model)) == IN_BF16
    run.backward(model(run.split(X)).sum())
    assert model.bias.grad.tolist() == [1, 1]
    assert not torch.is_autocast_enabled("cpu")


def test_a_released_average_goes_on():
    ema = torch.load(SAMPLES / "ema.pt", weights_only=False)
    ema.update()
    assert isinstance(ema, om.EMA)
    assert ema.state_dict()["averages"]["bias"].tolist() == [0.75, 0.75]


def test_released_values_open():
    batch, error = sample("batch"), sample("error")
    assert (type(batch), batch.rows, batch.global_rows, batch.start) == (om.Batch, 4, 4, 0)
    assert (type(error), error.hint) == (om.ShapeMismatchError, "yes")
    assert sample("precision") is om.Precision.BF16
    assert type(sample("cpu")) is om.DeviceCPU
    assert sample("finding") == om.testing.Finding("error", "no")
    assert sample("gpus").usage == {None: [1]}
    assert sample("placement") == om.placement("cpu", [0])
    assert sample("sbp") == [om.sbp.split(1), om.sbp.broadcast, om.sbp.partial_sum]
    assert [name for name, value in sample("names").items() if value is not getattr(om, name)] == []


def test_what_0_2_pickled_on_one_of_two_ranks_trains_on():
    old = torch.load(SAMPLES / "0.2.pt", weights_only=False)
    assert (old["batch"].rows, old["batch"].global_rows, old["per_row"]) == (2, 4, ["0", "1"])
    assert (old["rows"]["x"].tolist(), old["output"].shape) == ([[0, 0], [1, 1]], (2, 1))
    with om.Run(device="cpu") as run:
        run.load_state_dict(old["state"])
        model, x = run.model(old["model"], recompute=True), run.split(torch.arange(4.0).view(2, 2))
        model(x).sum().backward()
        old["ema"].update()
        old["metric"].update(x)
        assert (model[0][1].num_batches_tracked, old["ema"].state_dict()["updates"]) == (2, 2)
        assert old["metric"].compute() == 1


def test_released_values_of_virtual_gpus_open(virtual_gpus):
    gpu = sample("gpu")
    assert (type(gpu), gpu.device) == (om.DeviceGPU, torch.device("cuda:1"))
    assert sample("generator").initial_seed() == 7


@pytest.mark.parametrize("name", ["batch", "finding"])
def test_an_old_name_is_found_before_onemesh_is_imported_and_without_torch(name):
    code = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb')); assert 'torch' not in sys.modules"
    python(code, SAMPLES / f"{name}.pkl")


def test_a_saved_model_opens_and_runs_without_onemesh(run, tmp_path):
    files = [tmp_path / "new.pt", tmp_path / "saved_again.pt"]
    for model, file in zip([placed(run), released_model()], files, strict=True):
        torch.save(model, file)
    code = f"""
import sys, torch
sys.modules["onemesh"] = None
for file in sys.argv[1:]:
    assert torch.load(file, weights_only=False)(torch.ones(1, 2))[0, 0].item() == {IN_FP32}
"""
    python(code, *files)


def test_a_saved_model_compiles_to_one_graph_and_can_be_placed_again(run):
    model = torch.load(io.BytesIO(saved(placed(run))), weights_only=False)
    torch.compiler.reset()
    assert answer(torch.compile(lambda x: model(x), backend="eager", fullgraph=True)) == IN_FP32
    assert answer(run.model(model)) == IN_BF16


def test_a_deep_copy_keeps_its_hooks(run):
    assert answer(copy.deepcopy(placed(run))) == IN_BF16


def test_an_old_batch_can_be_trained_under_and_an_old_precision_passes_weights_only(tmp_path):
    batch = om.Batch.__new__(om.Batch)
    with om.Run(device="cpu") as run:
        model, x = run.model(torch.nn.Linear(1, 1)), run.split(torch.ones(2, 1))
        batch.__setstate__({name: value for name, value in vars(run.batch).items() if name != "_uses"})
        with run.using(batch):
            assert run.backward(model(x).mean()).isfinite()
    torch.save(om.Precision.BF16, tmp_path / "new.pt")
    assert torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "new.pt") == [
        "onemesh.devices.Precision"
    ]
    with torch.serialization.safe_globals([om.Precision]):
        assert torch.load(tmp_path / "new.pt") is om.Precision.BF16
