"""Ranks that are out of step are named, each with its line; ranks that only seem so are left alone."""

import pytest
from jobs import Job, line_of, write

from onemesh.job.launcher import Script
from onemesh.tools.rehearsal.rehearsing import rehearse

START = """
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
dist.init_process_group("nccl")
torch.cuda.set_device(RANK)
x = torch.ones(4, 4, device="cuda")
"""
# The script, and what is said of ranks 0 and 1, whose lines are marked.
FAULTY = {
    "validation on rank 0": (
        """
net = DDP(nn.BatchNorm1d(4).cuda())
if RANK == 0:
    net.eval()(x)  # rank 0
dist.barrier()  # rank 1
""",
        "broadcast of 8 float32 from rank 0 at {} (DDP shares the buffers)",
        "barrier at {}",
    ),
    "a batch more": (
        """
net = DDP(nn.Linear(4, 1).cuda())
for _ in range(4 - RANK):
    net(x).sum().backward()  # rank 0
dist.all_reduce(x)  # rank 1
""",
        "all_reduce (SUM) of 5 float32 at {} (in backward)",
        "all_reduce (SUM) of 16 float32 at {}",
    ),
    "a call that join does not make": (
        """
net = DDP(nn.Linear(4, 1).cuda())
with net.join():  # rank 1
    for _ in range(4 - RANK):
        net(x).sum().backward()
        dist.all_reduce(x)  # rank 0
""",
        "all_reduce (SUM) of 16 float32 at {}",
        "all_reduce (SUM) of 1 float32 at {} (`join`, after this rank's last batch)",
    ),
    "sharded blocks of one size": (
        """
class Either(nn.Module):
    def forward(self, x):
        return (self.image if RANK else self.text)(x)  # rank 0, # rank 1
net = Either()
net.image, net.text = fully_shard(nn.Linear(4, 4)), fully_shard(nn.Linear(4, 4))
fully_shard(net)(x)
""",
        "all_gather of 10 float32 at {} (FSDP gathers text)",
        "all_gather of 10 float32 at {} (FSDP gathers image)",
    ),
    "another reduction": (
        "dist.all_reduce(x, dist.ReduceOp.MAX if RANK else dist.ReduceOp.SUM)  # rank 0, # rank 1",
        "all_reduce (SUM) of 16 float32 at {}",
        "all_reduce (MAX) of 16 float32 at {}",
    ),
    "a rank that ends": (
        """
if RANK == 0:
    dist.barrier()
dist.barrier()  # rank 0, # rank 1
""",
        "barrier at {}",
        "ended, after barrier at {}",
    ),
    "a group against a transfer": (
        """
other = dist.new_group()
if RANK == 0:
    dist.all_reduce(x, group=other)  # rank 0
else:
    dist.irecv(x, 0).wait()  # rank 1
""",
        "all_reduce (SUM) of 16 float32 at {}",
        "recv of 16 float32 from rank 0 at {}",
    ),
}


def rehearsed(folder, monkeypatch, body, ranks=2):
    monkeypatch.chdir(folder)
    write(folder, START + body)
    return rehearse(Script("train.py"), ranks, ranks, capture=True)


@pytest.mark.parametrize("name", FAULTY)
def test_each_side_is_named_with_its_line(name, tmp_path, monkeypatch):
    body, *sides = FAULTY[name]
    verdict, _ = rehearsed(tmp_path, monkeypatch, body)
    [finding] = verdict.findings
    assert (finding.kind, finding.ranks, finding.where) == (
        "out-of-step",
        [0, 1],
        line_of(tmp_path, "# rank 0"),
    )
    for rank, side in enumerate(sides):
        assert f"rank {rank}: {side.format(line_of(tmp_path, f'# rank {rank}'))}" in finding.message


def test_ranks_that_are_only_slow_or_take_other_lines_pass(tmp_path, monkeypatch):
    body = """
pair = dist.new_group([0, 2])
if RANK != 1:
    dist.all_reduce(x, group=pair)
dist.broadcast(x, 0) if RANK else dist.broadcast(x.view(-1), 0)
dist.all_gather([x.new_empty(rank + 1) for rank in range(3)], x.new_ones(RANK + 1))
dist.all_to_all_single(x.new_empty(3 * RANK), x.new_ones(3), [RANK] * 3, [0, 1, 2])
if RANK == 1:  # it has a call open, and is idle, but is not waiting
    work = dist.irecv(x, 0)
    time.sleep(5.5)
dist.barrier()
if RANK < 2:
    work.wait() if RANK else dist.send(x, 1)
dist.barrier()
"""
    verdict, outcome = rehearsed(tmp_path, monkeypatch, body, 3)
    assert verdict.code == 0, f"{outcome.output}\n{verdict}"


def test_a_ranks_own_error_is_not_taken_for_being_out_of_step(tmp_path, monkeypatch):
    verdict, _ = rehearsed(tmp_path, monkeypatch, "1 / RANK\ndist.barrier()")
    assert [(finding.kind, finding.ranks) for finding in verdict.findings] == [("error", [0])]


def test_timeout_ends_a_wait_for_an_idle_rank(tmp_path):
    write(tmp_path, START + "time.sleep(600 * RANK)\ndist.barrier()")
    with Job(tmp_path, "rehearse", "-n", 2, "--timeout", 1, "train.py") as job:
        assert job.wait().code == 1
    assert "timeout: 1 s" in job.err
    assert line_of(tmp_path, "sleep") in job.err


def test_what_libraries_do_on_real_gpus_is_no_finding(tmp_path, monkeypatch):
    write(
        tmp_path,
        """
        from torch.distributed.checkpoint import state_dict as states
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Shard, init_device_mesh, parallel
        device = torch.device("cuda", RANK)
        dist.init_process_group("nccl", device_id=device)
        assert not torch.cuda.is_initialized()  # so the mesh chooses the GPU
        model = fully_shard(torch.nn.Linear(4, 4))
        opt = torch.optim.AdamW(model.parameters())
        model(torch.ones(2, 4, device=device)).sum().backward()
        opt.step()
        options = states.StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
        whole = states.get_optimizer_state_dict(model, opt, options=options)
        states.set_optimizer_state_dict(model, opt, whole, options=options)

        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 4)).to(device)
        plan = {"0": parallel.ColwiseParallel(input_layouts=Shard(0))}
        plan["1"] = parallel.RowwiseParallel(output_layouts=Shard(0))
        parallel.parallelize_module(model, init_device_mesh("cuda", (2,)), plan)
        model(torch.ones(6, 4, device=device)).sum().backward()
        dist.barrier()
        """,
    )
    monkeypatch.chdir(tmp_path)
    verdict, outcome = rehearse(Script("train.py"), 2, 2, capture=True)
    assert verdict.code == 0, f"{outcome.output}\n{outcome.report}\n{verdict}"


def test_a_buffer_that_nccl_cannot_send_is_named(tmp_path, monkeypatch):
    body = """
net = nn.Linear(4, 2)
net.register_buffer("codes", torch.arange(4, dtype=torch.int16))
DDP(net.cuda())
"""
    [finding] = rehearsed(tmp_path, monkeypatch, body)[0].findings
    assert (finding.kind, finding.attribute, finding.where) == (
        "kernel",
        "Linear.codes",
        line_of(tmp_path, "DDP(net"),
    )
    assert finding.message.endswith("NCCL process group: Short")
