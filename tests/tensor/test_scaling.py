"""With no edits, the busiest of four ranks does about a quarter of one rank's work."""

import contextlib
import functools
import os
import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from geometric import Batch, Data, GCNConv, global_mean_pool
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import onemesh as om
from onemesh.tensor.sharded import tensors_in

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "use_cache": False, "attention_dropout": 0.1}


class Elements(TorchDispatchMode):
    """Counts the elements of all new tensors."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not any(each.alias_info for each in op._schema.returns):
            self.count += sum(
                x.numel() for x in tensors_in(result) if type(x) is torch.Tensor and not x.is_meta
            )
        return result


def texts():
    return [{"input_ids": torch.randint(3, 64, (40 + 7 * row % 24,))} for row in range(32)]


def pad(rows):
    ids = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.where(ids > 0, -100)}


def of_hugging_face(run, model, rows, collate=pad):
    return run.model(model), run.loader(rows, 32, collate_fn=collate), lambda batch: model(**batch).loss


def padded(run):
    return of_hugging_face(run, hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), texts())


def packed(run):
    rows = [{"input_ids": row["input_ids"][:20].tolist()} for row in texts()]
    return of_hugging_face(
        run, hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), rows, hf.DataCollatorWithFlattening()
    )


def experts(run, implementation="eager"):
    config = hf.MixtralConfig(**TEXT, output_router_logits=True, experts_implementation=implementation)
    return of_hugging_face(run, hf.MixtralForCausalLM(config), texts())


def grouped_experts(run):
    return experts(run, "grouped_mm")


def text_with_images(run):
    vision = hf.CLIPVisionConfig(
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=16,
        patch_size=4,
    )
    config = hf.LlavaConfig(
        vision_config=vision, text_config=hf.LlamaConfig(**TEXT), image_token_index=2, image_seq_length=16
    )
    rows = [{**row, "pixels": torch.randn(3, 16, 16)} for row in texts()]
    for row in rows:
        row["input_ids"][3:19] = 2

    def collate(rows):
        return pad(rows) | {"pixel_values": torch.stack([row["pixels"] for row in rows])}

    return of_hugging_face(run, hf.LlavaForConditionalGeneration(config), rows, collate)


def graphs(run):
    model = run.model(nn.ModuleList([GCNConv(8, 16), GCNConv(16, 16), nn.Linear(16, 2)]))
    sizes = [20 + 7 * row % 9 for row in range(32)]
    data = [Data(torch.randn(n, 8), torch.randint(n, (2, 3 * n)), y=torch.tensor([n % 2])) for n in sizes]

    def loss(g):
        x = model[1](F.dropout(model[0](g.x, g.edge_index).relu()), g.edge_index)
        return F.cross_entropy(model[2](global_mean_pool(x, g.batch)), g.y)

    return model, run.loader(data, 32, collate_fn=Batch.from_data_list), loss


def images(run, loss):
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 3, 3, padding=1)
    model = run.model(nn.ModuleList([nn.Linear(4, 3 * 16 * 16), nn.Sequential(*layers)]))
    return model, run.loader(torch.randn(32, 3, 16, 16), 32), functools.partial(loss, *model)


def a_generator(run):
    return images(
        run, lambda first, rest, x: (rest(first(torch.randn(len(x), 4)).view_as(x)) - x).abs().mean()
    )


def two_views(run):
    def loss(_, encoder, x):
        z = F.normalize(encoder(torch.cat([x, x.flip(3)])).mean(3).flatten(1))
        scores = (z @ z.T).masked_fill(torch.eye(len(z), dtype=torch.bool), -9)
        return F.cross_entropy(scores, torch.arange(len(z)).roll(len(x)))

    return images(run, loss)


def cost(work):
    with warnings.catch_warnings(), FlopCounterMode(display=False) as flops, Elements() as elements:
        warnings.simplefilter("error", om.SpeedWarning)
        work()
    return flops.get_total_flops(), elements.count


def of_a_step(workload):
    with om.Run(device="cpu") as run:
        _, loader, loss = workload(run)
        return cost(lambda: [loss(batch).backward() for batch in loader])


def of_an_example(name, *arguments):
    """Only the steps count: every rank makes the data set and the model."""
    sys.argv[1:], loop = arguments, om.Run.loader

    def counted(run, *args, **options):
        if not modes:
            modes.extend(stack.enter_context(mode) for mode in (FlopCounterMode(display=False), Elements()))
        return loop(run, *args, **options)

    modes = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(om.Run, "loader", counted))
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")["run"].close()
    return modes[0].get_total_flops(), modes[1].count


STEPS = padded, packed, experts, grouped_experts, text_with_images, graphs, a_generator, two_views
WORKLOADS = {each.__name__: functools.partial(of_a_step, each) for each in STEPS} | {
    "detection": functools.partial(of_an_example, "recipes/detection.py"),
    "speech": functools.partial(of_an_example, "fastspeech.py", "--epochs", "1"),
}
if Batch is None:
    del WORKLOADS["graphs"]


def all_costs(folder, names):
    os.chdir(folder)
    return {name: WORKLOADS[name]() for name in names}


@pytest.fixture(scope="module")
def costs(tmp_path_factory):
    return {
        n: om.launch(all_costs, n, tmp_path_factory.mktemp("runs"), WORKLOADS, timeout=120) for n in (1, 4)
    }


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_busiest_of_four_ranks_does_its_share(costs, name):
    flops, elements = torch.tensor([each[name] for each in costs[4]]).amax(0) / torch.tensor(
        costs[1][0][name]
    )
    assert flops <= 0.35
    assert elements <= 0.45
