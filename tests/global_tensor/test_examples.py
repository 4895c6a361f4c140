import contextlib
import copy
import io
import runpy
import sys
import warnings
from collections import Counter
from pathlib import Path

import jobs
import pytest
import torch
import torch.nn.functional as F
from global_helpers import B, me
from ranks import THOROUGH

import onemesh as om

FOLDER = Path(__file__).parents[2] / "examples" / "global_tensors"
STEPS, ROWS = 20 if THOROUGH else 3, 7


def _state(model, optimizer):
    return [*model.state_dict().values(), *(state["momentum_buffer"] for state in optimizer.state.values())]


def _flat(tensors):
    return torch.cat([om.to_local(tensor).detach().double().flatten() for tensor in tensors])


class _GivenMask(torch.nn.Module):
    def forward(self, x):
        return x * self.mask


def _mobilenet_steps():
    """Each step on all ranks, and the same step from the same state in plain PyTorch on one of them."""
    warnings.simplefilter("error")
    example = runpy.run_path(str(FOLDER / "mobilenet_v2.py"))
    om.add_methods()
    torch.manual_seed(0)
    placement = om.placement("cpu")
    size = len(placement.ranks)
    plain = example["mobilenet_v2"](width=0.1).double()
    model = copy.deepcopy(plain).to_global(placement, B)
    plain[-2] = _GivenMask()
    optimizer, plain_optimizer = (
        torch.optim.SGD(m.parameters(), lr=0.01, momentum=0.9) for m in (model, plain)
    )
    layouts, distances = set(), []
    for module in model.modules():
        module.register_forward_hook(lambda module, inputs, output: layouts.add(output.sbp))

    for step, (images, labels) in enumerate(example["batches"](ROWS, 16, STEPS)):
        images = images.double()
        before = [om.to_local(tensor).clone() for tensor in _state(model, optimizer)]
        torch.manual_seed(step)
        mine = (part.tensor_split(size)[me()] for part in (images, labels))
        with om.global_tensor.traffic() as transfers:
            loss = example["train_step"](model, optimizer, *mine, placement)

        # One rank's dropout, from the same seed.
        torch.manual_seed(step)
        alone = om.ones(ROWS, plain[-1].in_features, placement=om.placement("cpu", [step % size]), sbp=B)
        plain[-2].mask = F.dropout(alone.double(), 0.2).to_local()
        if step % size != me():
            continue
        for parameter in plain.parameters() if step else ():
            plain_optimizer.state[parameter]["momentum_buffer"] = torch.empty_like(parameter)
        for mine, theirs in zip(_state(plain, plain_optimizer), before, strict=True):
            mine.copy_(theirs)
        plain_optimizer.zero_grad()
        plain_loss = F.cross_entropy(plain(images), labels)
        plain_loss.backward()
        plain_optimizer.step()
        for found, expected in [
            ([loss], [plain_loss]),
            ([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()]),
            (list(model.parameters()), list(plain.parameters())),
            ([b for b in model.buffers() if b.ndim], [b for b in plain.buffers() if b.ndim]),
        ]:
            distances.append(((_flat(found) - _flat(expected)).norm() / _flat(expected).norm()).item())

    channels = [module.num_features for module in model.modules() if hasattr(module, "num_features")]
    weights = sum(p.numel() for p in model.parameters())
    return distances, layouts, transfers, channels, weights


@pytest.mark.parametrize("size", [2, 3] if THOROUGH else [3])
def test_mobilenet_steps_match_one_device_and_activations_stay_split(size):
    results = om.launch(_mobilenet_steps, size)
    distances = [distance for result in results for distance in result[0]]
    assert len(distances) == 4 * STEPS and max(distances) < 1e-9
    for _, layouts, transfers, channels, weights in results:
        assert layouts == {(om.sbp.split(0),)}
        # On 3 ranks the script's 3, 2, 2 rows become 3, 3, 1: one image and one label change ranks.
        expected = {
            "native_batch_norm": len(channels),
            "native_batch_norm_backward": len(channels),
            "nll_loss_forward": 1,
            "gradients": 1,
            "to_global": 2 * (size - 2),
        }
        assert Counter(transfer.kind for transfer in transfers) == Counter(expected)
        statistics = sum(transfer.bytes for transfer in transfers if "batch_norm" in transfer.kind)
        assert statistics == 4 * sum(channels) * 8 * (size - 1)
        assert 0 < next(t.bytes for t in transfers if t.kind == "gradients") <= weights * 8 * (size - 1)


def _run_scripts(*scripts):
    warnings.simplefilter("error", om.global_tensor.GatherWarning)
    sys.path.insert(0, str(FOLDER))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        for script in scripts:
            sys.argv = script.split()
            runpy.run_path(str(FOLDER / sys.argv[0]), run_name="__main__")
    return output.getvalue()


def _distances(output):
    return [float(line.split()[-1]) for line in output.splitlines() if line.startswith("relative distance")]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_examples_equal_one_device(size):
    distances = _distances(om.launch(_run_scripts, size, "tensor_parallel.py", "pipeline.py")[0])
    assert len(distances) == 2 and max(distances) < 1e-9


@pytest.mark.parametrize(
    ("size", "script"),
    [
        (2, "tensor_parallel.py"),
        (3, "pipeline.py"),
        (4, "data_and_tensor_parallel.py"),
        (2, "mobilenet_v2.py --steps 1"),
    ],
)
def test_examples_pass_rehearsal_on_cuda_placements(size, script, tmp_path):
    name, *arguments = script.split()
    with jobs.Job(tmp_path, "rehearse", "-n", size, FOLDER / name, *arguments) as job:
        assert job.wait().code == 0, job.err
    assert "no findings" in job.err and f"rank {size - 1}" in job.err
    assert "step 0: loss" in job.out if arguments else _distances(job.out)[0] < 1e-9


@pytest.mark.gpu(count=2)
def test_examples_equal_one_device_on_real_gpus():
    output = om.launch(_run_scripts, 2, "tensor_parallel.py", "pipeline.py", "mobilenet_v2.py --steps 2")[0]
    assert 'placement("cuda"' in output and max(_distances(output)) < 1e-9
