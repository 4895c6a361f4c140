"""A step's time and cost."""

import json
import re
import statistics
from pathlib import Path

import pytest
from fits import START, WEIGHTS, answered, command, line
from jobs import write

from onemesh.errors import InvalidArgumentError
from onemesh.tools.fit import gpus
from onemesh.tools.fit.timing import FLASH, KERNEL, MARK, PRODUCT, GroupSize, Task, play

H100, NETWORK = gpus.named("h100").sheet, 50e9


def seconds(*tasks, sheet=H100, network=NETWORK):
    return play(list(tasks), sheet, network).step_seconds


def product(flops=10**14, kind=PRODUCT, precision="bfloat16", **more):
    return Task(kind, 0, 10**6, flops=flops, useful=flops, precision=precision, **more)


def summed(nbytes=10**10, group=(8, 8), kind="all_reduce", stream=0, **more):
    return Task(kind, stream, nbytes, group=GroupSize(*group), **more)


def test_a_kernel_takes_the_time_of_its_arithmetic_and_its_traffic():
    assert 0.5 < play([product()], H100, NETWORK).mfu < 0.8
    assert seconds(product(precision="tf32")) == pytest.approx(2 * seconds(product()), rel=0.01)
    assert seconds(product(precision="float32")) > 10 * seconds(product())
    assert seconds(product(kind=FLASH)) > seconds(product())
    assert 1 < seconds(Task(KERNEL, 0, H100.memory, flops=1)) < 1.5
    v100 = gpus.named("v100").sheet
    assert seconds(product(), sheet=v100) > 5 * seconds(product(precision="float16"), sheet=v100)


def test_small_kernels_wait_for_the_host_unless_it_has_run_ahead():
    small = [Task(KERNEL, 0, 8) for _ in range(1000)]
    timing, large = play(small, H100, NETWORK), product()
    assert timing.waiting_seconds > 2 * timing.compute_seconds
    assert seconds(large, *small) == pytest.approx(seconds(large) + timing.compute_seconds)
    read = Task(MARK, None, needs=(large,))
    assert seconds(large, read, *small) == pytest.approx(seconds(large) + timing.step_seconds, rel=0.001)


def test_only_the_waiting_that_is_not_overlapped_counts():
    alone, both = seconds(summed()), seconds(summed()) + seconds(product())
    assert seconds(summed(), product()) == pytest.approx(both, rel=0.001)
    for beside in (summed(async_op=True), summed(stream=1)):
        assert play([beside, product()], H100, NETWORK).waiting_seconds < alone / 4
        assert seconds(beside, product(needs=(beside,))) == pytest.approx(both, rel=0.001)
    assert seconds(summed(stream=1), summed(stream=2)) == pytest.approx(2 * alone, rel=0.001)  # one link


def test_a_collective_goes_at_the_pace_of_its_slowest_link():
    one_card = seconds(summed(group=(16, 1)))
    assert 1 < one_card / (10**10 / NETWORK) < 1.5
    assert seconds(summed(group=(16, 4))) == pytest.approx(one_card / 4, rel=0.01)
    assert seconds(summed(group=(16, 8)), network=1e15) == pytest.approx(seconds(summed()), rel=0.01)
    assert seconds(summed(group=(16, 8), kind="all_to_all")) > 4 * seconds(summed(group=(16, 8)))
    assert seconds(summed(8, (1024, 8))) > 5 * seconds(summed(8))


def test_the_error_that_an_answer_tells_is_that_of_the_benchmark():
    table = (Path(__file__).parents[3] / "docs/benchmarks.md").read_text().partition("<!-- fit_time -->")[2]
    ratios = re.findall(r"published: .*? \| ([\d.]+) ", table.partition("<!-- end -->")[0])
    errors = [abs(float(ratio) - 1) for ratio in ratios]
    assert (statistics.median(errors), max(errors)) == pytest.approx(gpus.TIME_ERRORS, abs=0.011)


def test_the_speed_of_a_network():
    assert {gpus.bandwidth(text) for text in ("400Gb/s", "400 Gbps", "50GB/s", "0.4Tbit/s")} == {50e9}
    for text in ("400", "0Gb/s", "400gb/s", "fast", "-1GB/s"):
        with pytest.raises(InvalidArgumentError, match="such as 400Gb/s"):
            gpus.bandwidth(text)


def test_the_command_tells_time_and_cost_on_the_named_network():
    body = """
dist.init_process_group("nccl")
model = nn.parallel.DistributedDataParallel(stack().cuda())
train(model, lambda y: y.sum(), rows=4096)
"""
    fast = answered(body, 16)
    assert fast.timing.waiting_seconds < 0.1 * fast.timing.step_seconds and fast.hours is fast.dollars is None
    options = ["--gpus-per-node", 2, "--network", "1GB/s", "--price", 2.5, "--total-steps", 9000]
    job = command("-n", 16, *options, "--json", "answer.json", "train.py")
    slow = json.loads(Path("answer.json").read_text())
    step, traffic = slow["step_seconds"], 2 * WEIGHTS * 15 / 16 / 2e9
    assert slow["compute_seconds"] == fast.timing.compute_seconds and traffic < step < 1.6 * traffic
    assert slow["compute_seconds"] + slow["waiting_seconds"] == pytest.approx(step)
    assert slow["mfu"] == pytest.approx(slow["flops"] / step / 989e12)
    assert (slow["hours"], slow["dollars"]) == pytest.approx((2.5 * step, 2.5 * step * 16 * 2.5))
    assert (slow["lines"][0]["where"], slow["lines"][0]["operator"]) == (line("backward"), "mm")
    assert all(text in " ".join(job.out.split()) for text in ("A step takes", "and cost $", "was off by"))
    write(Path.cwd(), START)
    assert "--price takes" in command("--price", "nan", "train.py").err


def test_what_a_step_computes_and_where():
    body = """
from torch.utils.checkpoint import checkpoint
layer = nn.Linear(128, 128, bias=False).cuda().bfloat16()
opt = torch.optim.SGD(layer.parameters())
x = torch.ones(1, 8, 1 << 15, 128, dtype=torch.bfloat16, device="cuda")
def attend(x):
    y = layer(x)
    return F.scaled_dot_product_attention(y, y, y, is_causal=True)
for step in range(100):
    checkpoint(attend, x, use_reentrant=False).sum().backward()
    opt.step()
    if step % 50 == 0:
        with torch.no_grad():
            attend(x)
"""
    answer, attention, linear = answered(body), 2 * 8 * 2**30 * 128, 2 * 8 * 2**15 * 128**2
    assert answer.flops == (1 + 1 + 2.5) * attention + 3 * linear
    assert answer.timing.mfu == pytest.approx(
        (3 * attention + 2 * linear) / answer.timing.step_seconds / 989e12
    )
    first = answer.timing.lines[0]
    assert first["where"] == line("is_causal") and first["seconds"] > 0.95 * answer.timing.compute_seconds
