import collections
import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import onemesh as om
from onemesh._util import pytree


class FastSpeech(nn.Module):
    """Repeats each token's encoding for its duration, so a replica's output is as long as its longest row."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 6)
        self.encoder = nn.GRU(6, 6, batch_first=True)
        self.mel = nn.Linear(6, 80)
        self.unused = nn.Linear(2, 2)
        self.embedding.weight.requires_grad_(False)
        self.register_buffer("scale", torch.tensor(0.5))

    def forward(self, text, durations):
        encoded, _ = self.encoder(self.embedding(text) * self.scale)
        rows = [row.repeat_interleave(counts, 0) for row, counts in zip(encoded, durations, strict=True)]
        frames = durations.sum(1)
        mel = self.mel(pad_sequence(rows, batch_first=True))
        return mel * om.make_non_pad_mask(frames).unsqueeze(-1), frames


def speech(rows=8):
    torch.manual_seed(0)
    frames = torch.tensor([170, 90, 120, 31, 303, 200, 17, 250])[:rows]
    durations = torch.stack([frames - 10, torch.full((rows,), 4), torch.full((rows,), 6)], 1)
    return FastSpeech().double(), torch.randint(10, (rows, 3)), durations


def train(model, text, durations):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        mel, frames = model(text, durations)
        ((mel - 1).square().sum(-1)[om.make_non_pad_mask(frames)].mean()).backward()
        optimizer.step()
    return [(p.detach().cpu(), None if p.grad is None else p.grad.cpu()) for p in model.parameters()]


def check_one_devices_gradients(rows, device_ids=None):
    model, text, durations = speech(rows)
    expected = train(copy.deepcopy(model), text, durations)
    parallel = om.DataParallel(model.cuda(device_ids and device_ids[0]), device_ids)
    torch.testing.assert_close(train(parallel, text, durations), expected, rtol=1e-9, atol=1e-12)


def check_torchs_cannot_gather():
    model, text, durations = speech()
    with pytest.raises(RuntimeError, match=r"invalid shape \[4, 303, 80\], but expected \[4, 170, 80\]"):
        nn.DataParallel(model.cuda(), [0, 1])(text, durations)


def test_ragged_outputs_fail_under_torchs_data_parallel(virtual_gpus):
    check_torchs_cannot_gather()


@pytest.mark.parametrize(
    ("gpus", "rows", "device_ids"), [(2, 8, None), (4, 7, None), (4, 3, None), (2, 1, None), (4, 8, [3, 1])]
)
def test_ragged_outputs_train_with_one_devices_gradients(virtual_gpus, gpus, rows, device_ids):
    used = virtual_gpus(gpus)
    check_one_devices_gradients(rows, device_ids)
    assert used.usage == {None: sorted(device_ids or range(min(gpus, rows)))}


@pytest.mark.gpu(2)
def test_ragged_outputs_on_real_gpus():
    check_torchs_cannot_gather()
    check_one_devices_gradients(8)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(2, 2)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def parallel(function, **options):
    return om.DataParallel(Calls(function).to("cuda" if torch.cuda.is_available() else "cpu"), **options)


@dataclasses.dataclass
class Output:
    loss: torch.Tensor
    extras: dict


Pair = collections.namedtuple("Pair", "left right")


def everything(self, x, names, *, scale):
    extras = {
        "rows": len(x),
        "accuracy": len(x) / 4,
        "array": x.cpu().numpy()[:, : len(x) - 1],
        "nothing": None,
        "language": "en",
        "texts": [name.upper() for name in names],
        "tokens": [[1] * len(name) for name in names],
        "layers": [x, x * scale],
        "pair": Pair(np.float32(1.5), True),
    }
    return Output(self.layer(x).mean(), extras)


def test_numbers_arrays_none_strings_and_nests_are_gathered(virtual_gpus):
    x = torch.arange(10.0).view(5, 2)
    out = parallel(everything, pad_value=-1, output_device=1)(
        x, ["a", "bb", "c", "d", "e"], scale=torch.tensor(2)
    )
    assert out.loss.shape == (2,)
    assert {tensor.device for tensor in pytree.tensors(out)} == {torch.device("cuda:1")}
    assert pytree.map_tensors(torch.Tensor.tolist, out.extras) == {
        "rows": [3, 2],
        "accuracy": [0.75, 0.5],
        "array": [[0, 1], [2, 3], [4, 5], [6, -1], [8, -1]],
        "nothing": None,
        "language": "en",
        "texts": ["A", "BB", "C", "D", "E"],
        "tokens": [[1], [1, 1], [1], [1], [1]],
        "layers": [x.tolist(), (x * 2).tolist()],
        "pair": Pair([1.5, 1.5], [True, True]),
    }


def test_the_output_has_the_same_form_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    out = parallel(everything, device_ids=[0, 1])(torch.ones(2, 2), ["a", "b"], scale=1)
    assert (out.loss.shape, out.extras["rows"].tolist(), out.extras["texts"]) == ((1,), [2], ["A", "B"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [1, 2, 4, 5])
def test_a_loaders_tuple_of_names_stays_with_its_rows(virtual_gpus, rows):
    x, names = torch.utils.data.default_collate([(torch.tensor(i), "abcde"[i]) for i in range(rows)])
    pair = parallel(lambda _, x, names: ([f"{i}{n}" for i, n in zip(x.tolist(), names, strict=True)], names))
    assert pair(x, names) == (["0a", "1b", "2c", "3d", "4e"][:rows], names)


@pytest.mark.filterwarnings("error")
def test_the_calls_own_arguments_are_no_column(virtual_gpus):
    assert parallel(lambda _, a, b, x: a + b)("a", "b", x=torch.ones(2)) == "ab"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", [1, 4, 5])
def test_per_row_items_stay_whole(virtual_gpus, rows):
    images = om.PerRow(torch.ones(3, index + 1) for index in range(rows))
    found = parallel(lambda self, images: om.PerRow({"box": i * self.layer.bias[0]} for i in images))(images)
    assert [item["box"].shape for item in found] == [image.shape for image in images]
    assert {tensor.device for tensor in pytree.tensors(found)} == {torch.device("cuda:0")}
    with pytest.raises(om.ShapeMismatchError, match=rf"args\[1\] to have an item for each of the {rows}"):
        parallel(everything)(images, om.PerRow(range(9)))


@pytest.mark.filterwarnings("error")
def test_a_list_of_tensors_is_joined_where_uneven_shares_tell(virtual_gpus):
    model = parallel(lambda _, x: [row.expand(3) for row in x])
    assert [row.tolist() for row in model(torch.arange(5))] == [[i] * 3 for i in range(5)]
    assert parallel(lambda _, x: ["cat", "dog"])(torch.ones(6)) == ["cat", "dog"]


@pytest.mark.parametrize(
    ("result", "extra"),
    [
        ([0.1, 0.9], None),
        (["cat", "dog"], None),
        ([torch.ones(2)] * 2, None),
        (None, (1, 2, 3, 4)),
        (None, [tuple("abcd")] * 4),
        (None, [torch.ones(8)] * 4),
        (None, [torch.ones(4, 4)] * 4),
    ],
)
def test_a_sequence_that_may_or_may_not_hold_rows_is_refused(virtual_gpus, result, extra):
    with pytest.raises(om.InvalidArgumentError, match=r"whether (output|args\[1\]) holds an item"):
        parallel(lambda *_: result)(torch.ones(4), extra)


def test_a_dict_a_named_tuple_and_a_size_are_fixed_members(virtual_gpus):
    x = torch.arange(2.0)
    out = parallel(lambda _, pair, size: {"sum": pair.left + pair.right, "size": size})(
        Pair(x, x), torch.Size([3, 4])
    )
    assert (out["sum"].tolist(), out["size"]) == ([0, 2], (3, 4))


def test_a_list_that_was_seen_to_be_fixed_stays_so_in_a_short_last_batch(virtual_gpus):
    model = parallel(lambda _, pair, size: [pair[0] * size[0], pair[1] * size[1]])
    for rows in (6, 4, 2):
        x = torch.arange(rows)
        assert [each.tolist() for each in model([x, x], [2, 3])] == [(2 * x).tolist(), (3 * x).tolist()]


def test_replicas_list_their_own_parameters(virtual_gpus):
    def look(self, x):
        return [f"{name} {p.device}" for name, p in self.named_parameters()][:1], sum(
            map(torch.sum, self.parameters())
        )

    model = parallel(look)
    names, total = model(torch.ones(2))
    assert names == ["layer.weight cuda:0", "layer.weight cuda:1"]
    total.sum().backward()
    assert model.module.layer.bias.grad.tolist() == [2, 2]


def test_tied_sparse_and_partly_used_weights_get_one_devices_gradients(virtual_gpus):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.rare = (
                nn.Embedding(4, 2, sparse=True),
                nn.Parameter(torch.ones(2, dtype=torch.cfloat)),
            )
            self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)
            self.second.weight = self.first.weight

        def forward(self, tokens):
            out = self.second(self.first(self.table(tokens)))
            return out + (tokens == 3)[:, None] * self.rare.abs() if (tokens == 3).any() else out

    model, tokens = Net(), torch.tensor([0, 1, 1, 3])
    twin = copy.deepcopy(model).cuda()
    model(tokens).square().sum().backward()
    om.DataParallel(twin)(tokens).square().sum().backward()
    for mine, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(mine.grad.cpu().to_dense(), theirs.grad.to_dense())


def test_replicas_run_under_the_callers_modes(virtual_gpus):
    def look(self, x):
        return (
            self.layer(x),
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.cuda.current_device(),
        )

    with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16):
        out, *modes = parallel(look)(torch.ones(2, 2))
    assert out.dtype == torch.bfloat16
    assert [mode.tolist() for mode in modes] == [[False, False], [True, True], [0, 1]]


def test_rows_on_another_dim(virtual_gpus):
    x, lengths = torch.randn(4, 3, 2), torch.tensor([4, 2, 1])
    out, same = parallel(lambda _, x, lengths: (x[: lengths.max()], lengths), dim=1)(x, lengths)
    x[1:, 2] = 0
    assert torch.equal(out.cpu(), x) and same.tolist() == [4, 2, 1]


def test_inputs_with_one_row_are_shared_and_with_several_for_each_are_cut(virtual_gpus):
    sizes = parallel(lambda _, *inputs: tuple(map(len, inputs)))(torch.ones(1, 9), torch.ones(3), np.ones(6))
    assert [size.tolist() for size in sizes] == [[1, 1], [2, 1], [4, 2]]


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda _, x: x.squeeze(), r"output to have one number of dims, but got shapes \[2, 2\] and \[2\]"),
        (
            lambda _, x: {"a": x if len(x) > 1 else None},
            r"output\['a'\] to be a tensor or number in every replica",
        ),
        (lambda _, x: {len(x): x}, r"is a dict with \[2\] in one and a dict with \[1\] in another"),
    ],
)
def test_outputs_that_cannot_be_joined_are_named(virtual_gpus, function, text):
    with pytest.raises(om.ShapeMismatchError, match=text):
        parallel(function)(torch.ones(3, 2))


def test_bad_use_gets_one_clear_error(virtual_gpus):
    with pytest.raises(om.ShapeMismatchError, match=r"kwargs\['mask'\] to have the batch's 4 rows"):
        parallel(everything)(torch.ones(4, 2), mask=torch.ones(5, 5))
    with pytest.raises(om.DeviceMismatchError, match="weight is on cpu"):
        om.DataParallel(nn.Linear(2, 2))(torch.ones(4, 2))
    with pytest.raises(om.UnavailableError, match="from 0 to 1, but got 2"):
        om.DataParallel(nn.Linear(2, 2), [0, 2])
    with pytest.raises(om.InvalidArgumentError, match="once each"):
        om.DataParallel(nn.Linear(2, 2), [1, 1])
    with pytest.raises(ZeroDivisionError):
        parallel(lambda _, x: 1 / (len(x) - 1))(torch.ones(3))


@pytest.mark.filterwarnings("error")
def test_force_gatherable_lets_torchs_data_parallel_gather(virtual_gpus):
    def step(self, x):
        loss = self.layer(x).sum()
        return om.force_gatherable(
            (loss, {"rows": len(x), "array": np.ones((1, 2))[:, ::-1], "no": None}), x.device
        )

    model = Calls(step).cuda()
    loss, stats = nn.DataParallel(model)(torch.ones(3, 2))
    assert (loss.shape, stats["rows"].tolist(), stats["array"].shape, stats["no"]) == (
        (2,),
        [2, 1],
        (2, 2),
        None,
    )
    loss.sum().backward()
    assert model.layer.bias.grad.tolist() == [3, 3]


def test_a_runs_microbatches_give_the_whole_batchs_gradient(virtual_gpus):
    with om.Run(device="cuda") as run:
        model, rows = run.model(nn.Linear(2, 1)), torch.arange(10.0).view(5, 2)
        for x in run.microbatches(run.split(rows), 3):
            run.backward((om.DataParallel(model)(x) * x).mean())
        expected = rows.T @ rows.sum(1) / rows.numel()
        torch.testing.assert_close(model.weight.grad[0].cpu(), expected)
