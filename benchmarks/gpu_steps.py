"""For gpu.py: time and peak memory of steps in bf16 on one GPU, with exactness on, and in plain PyTorch.

Each MODEL:RUNTIME may have a process of its own. They warm up side by side, and are timed one at a time.
"""

import argparse
import contextlib
import fcntl
import functools
import json
from pathlib import Path

import harness
import torch
import transformers as hf
from torch import nn

import onemesh as om


def workload(name, small):
    """A model with its default dropout, and its arguments for one batch."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2} if small else {}
    if name == "ResNet-50":
        config = hf.ResNetConfig(
            **({"depths": [1], "hidden_sizes": [8], "embedding_size": 4} if small else {})
        )
        x = torch.randn(4, 3, 16, 16) if small else torch.randn(64, 3, 224, 224)
        return hf.ResNetForImageClassification(config), {
            "pixel_values": x,
            "labels": torch.randint(2, (len(x),)),
        }
    if name == "GPT-2":
        model, shape = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, use_cache=False)), (8, 512)
    else:
        model, shape = hf.BertForMaskedLM(hf.BertConfig(**sizes)), (32, 128)
    ids = torch.randint(1000, (2, 4) if small else shape)
    return model, {"input_ids": ids, "labels": ids}


@contextlib.contextmanager
def lock(folder, kind):
    with open(folder / "lock", "a") as file:
        fcntl.flock(file, kind)
        yield


def keep(folder, name, runtime, unit, values):
    (draft := folder / f"{name} {unit} {runtime}").write_text(json.dumps([name, runtime, unit, values]))
    draft.rename(f"{draft}.json")  # this process may be ended at any time


def timed(step, device, small):
    """The seconds of each round, and the peak of memory in MiB."""
    if device == "cpu":
        return harness.interleave({"": step}, 1)[""], [0]
    torch.cuda.reset_peak_memory_stats()
    seconds = harness.interleave({"": step}, *((1, 1) if small else (7, 6)), torch.cuda.synchronize)[""]
    return seconds, [torch.cuda.max_memory_allocated() / 2**20]


def steps(folder, name, runtime, way, device, small):
    with contextlib.ExitStack() as stack:
        with lock(folder, fcntl.LOCK_SH):
            ours = runtime == "onemesh"
            run = stack.enter_context(om.Run(device=device, precision="bf16")) if ours else None
            model, batch = workload(name, small)
            model = run.model(model) if run else model.to(device)
            batch = {field: tensor.to(device) for field, tensor in batch.items()}
            opt = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
            if way == "compiled":
                model = torch.compile(model, backend="aot_eager" if small else "inductor")

            def step():
                opt.zero_grad()
                with contextlib.nullcontext() if run else torch.autocast(device, torch.bfloat16):
                    loss = model(**run.split(batch) if run else batch).loss
                loss.backward()
                opt.step()

            for _ in range(1 if small and way != "fitted" else 10):
                step()
            torch.get_device_module(device).synchronize()
            print("warm")
        with lock(folder, fcntl.LOCK_EX):
            seconds, memory = timed(step, device, small)
            keep(folder, f"Step, {name}, {way}", runtime, "s", seconds)
            keep(folder, f"Peak memory, {name}, {way}", runtime, "MiB", memory)


def dropout(folder, small):
    x = torch.ones((4, 8) if small else (32, 1024, 1024), dtype=torch.bfloat16, device="cuda")
    name, drop = "Dropout, 32M elements", functools.partial(nn.functional.dropout, x, 0.1)
    with lock(folder, fcntl.LOCK_SH), om.Run(device="cuda") as run:
        run.split(x)
        drop()
        print("warm")
    with lock(folder, fcntl.LOCK_EX):
        keep(folder, name, "plain", "s", timed(drop, "cuda", small)[0])
        with om.Run(device="cuda") as run:
            run.split(x)  # draws are keyed while a batch is current
            keep(folder, name, "onemesh", "s", timed(drop, "cuda", small)[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("way", choices=["eager", "compiled", "fitted"])
    parser.add_argument("parts", nargs="+", metavar="MODEL:RUNTIME")
    parser.add_argument("--small", action="store_true", help="tiny models, without a GPU")
    arguments = parser.parse_args()
    folder, way, small = arguments.folder, arguments.way, arguments.small
    device = "cpu" if small and way == "compiled" else "cuda"  # virtual GPUs compile nothing
    with om.testing.virtual_gpus(1) if small and way == "eager" else contextlib.nullcontext():
        for name, runtime in (part.split(":") for part in arguments.parts):
            if name == "dropout":
                dropout(folder, small)
            else:
                steps(folder, name, runtime, way, device, small)


if __name__ == "__main__":
    main()
