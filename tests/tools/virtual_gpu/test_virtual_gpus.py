"""What ordinary scripts use of CUDA beside tensors, and that nothing of it stays behind."""

import gc
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import onemesh as om

GPU = torch.device("cuda", 1)


def snapshot():
    owners = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    owners += [torch.Tensor, torch.UntypedStorage, torch.autograd.Function, torch.distributed.ProcessGroup]
    owners += [threading.Thread]
    attributes = {(id(owner), name): value for owner in owners for name, value in vars(owner).items()}
    return attributes, dict(os.environ), list(torch.serialization._package_registry)


def train(model, x):
    optimizer = torch.optim.Adam(model.parameters())
    model(x).sum().backward()
    optimizer.step()


def test_torch_is_left_as_it_was_even_after_an_error():
    train(nn.Linear(2, 2), torch.ones(4, 2))
    with om.testing.virtual_gpus(1):  # the first use imports parts of torch
        pass
    available, before = torch.cuda.is_available(), snapshot()
    with pytest.raises(om.DeviceMismatchError), om.testing.virtual_gpus(2):
        model = nn.DataParallel(nn.Linear(2, 2).cuda())
        train(model, torch.ones(4, 2))
        torch.set_default_device("cuda")
        model.module(torch.ones(2, device="cpu"))
    after = snapshot()
    assert [key[1] for key, value in before[0].items() if after[0].get(key) is not value] == []
    assert [key[1] for key in after[0].keys() - before[0].keys() if "_cuda" in key[1]] == []
    assert after[1:] == before[1:]
    assert torch.cuda.is_available() == available
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert model.module(torch.Tensor([1, 2])).device.type == "cpu"


def test_steps_leave_no_objects_behind(virtual_gpus):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Dropout()).to(GPU), torch.ones(4, 2, requires_grad=True)
    optimizer = torch.optim.Adam(model.parameters())

    def blocks_after(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            checkpoint(model, x.to(GPU), use_reentrant=True).sum().backward()
            optimizer.step()
        gc.collect()
        sys._clear_type_cache()  # it keeps attribute names, up to a bound
        return sys.getallocatedblocks()

    before = blocks_after(60)
    assert blocks_after(160) - before < 80


def test_blocks_nest_and_earlier_tensors_are_on_the_cpu():
    earlier = torch.ones(2)
    with om.testing.virtual_gpus(2):
        with om.testing.virtual_gpus(4):
            assert torch.cuda.device_count() == 4
        assert torch.cuda.device_count() == 2
        with pytest.raises(RuntimeError, match="cuda:0 and cpu"):
            earlier + torch.ones(2).cuda()


def test_an_inner_block_leaves_the_outer_ones_tensors_where_they_are():
    with om.testing.virtual_gpus(2):
        tensor = torch.ones(2, device=GPU)
        with om.testing.virtual_gpus(2):
            pass
        assert tensor.device == GPU


@pytest.mark.parametrize("n", [0, -1, 65, 1.5, "2", True])
def test_a_bad_number_of_gpus_is_refused(n):
    with pytest.raises(om.InvalidArgumentError, match="from 1 to 64"), om.testing.virtual_gpus(n):
        pass


def test_fixture_gives_two_gpus_or_as_many_as_asked(virtual_gpus):
    assert torch.cuda.device_count() == 2
    gpus = virtual_gpus(3)
    torch.ones(1, device="cuda:2")
    assert gpus.usage == {None: [2]}
    assert [finding.message for finding in gpus.findings] == ["no rank uses GPUs 0-1"]


def test_the_plugin_imports_no_torch():
    code = "import sys, onemesh.pytest_plugin; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_launched_ranks_are_watched_too(virtual_gpus):
    gpus = virtual_gpus(2)
    assert om.launch(lambda: str(torch.ones(1).cuda().device), 2) == ["cuda:0", "cuda:0"]
    assert gpus.usage == {0: [0], 1: [0]}
    assert [finding.kind for finding in gpus.findings] == ["shared-gpu", "idle-gpu"]


def test_groups_refuse_and_take_what_their_back_end_does(virtual_gpus):
    def refusals():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        host, tensor = dist.new_group(backend="gloo"), torch.ones(2, 2).cuda()
        with pytest.raises(ValueError, match="Tensors must be contiguous"):
            dist.all_reduce(tensor[:, 0])
        with pytest.raises(RuntimeError, match="gloo cannot send a CUDA tensor"):
            dist.send(tensor, 1 - dist.get_rank(), host)
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        whole, stacked = torch.tensor([1 + 3 * dist.get_rank()]).cuda(), torch.empty(8).cuda()
        dist.all_reduce(whole, dist.ReduceOp.AVG)
        dist.all_gather_into_tensor(stacked, tensor)
        assert (whole.tolist(), stacked.tolist()) == ([2], [1] * 8)
        dist.all_reduce(tensor, group=host)
        return tensor.sum().item()

    assert om.launch(refusals, 2) == [8, 8]


def test_queries(virtual_gpus):
    assert not torch.cuda.is_initialized()
    assert torch.accelerator.current_accelerator(check_available=True) == torch.device("cuda")
    assert torch.get_device_module() is torch.cuda
    assert torch.device(1) == GPU
    with torch.accelerator.device_index(1):
        assert torch.cuda.current_device() == torch.accelerator.current_device_index() == 1
    assert torch.cuda.is_initialized()
    assert torch.cuda.get_device_properties(GPU).total_memory == torch.cuda.mem_get_info()[1]
    assert (torch.cuda.get_device_capability(), torch.cuda.is_bf16_supported()) == ((8, 0), True)
    assert torch.cuda.max_memory_allocated() == torch.accelerator.memory_allocated() == 0
    assert torch.backends.cudnn.is_available() and torch.backends.cudnn.version() > 9000
    with torch.backends.cudnn.flags(enabled=True, benchmark=True), torch.cuda.nvtx.range("step"):
        tensor = torch.ones(2, device=GPU)
    assert (tensor.is_cuda, tensor.is_cpu, tensor.get_device()) == (True, False, 1)
    assert isinstance(tensor, torch.cuda.FloatTensor) and not isinstance(tensor, torch.FloatTensor)
    assert repr(tensor) == f"{tensor}" == "tensor([1., 1.], device='cuda:1')"
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def test_streams_and_events(virtual_gpus):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    side = torch.cuda.Stream(GPU)
    start.record()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        tensor = torch.ones(2, device="cuda")
    tensor.record_stream(torch.cuda.current_stream(GPU))
    torch.cuda.current_stream().wait_stream(side)
    end.record()
    torch.cuda.synchronize()
    assert (tensor.device, torch.cuda.current_stream()) == (GPU, torch.cuda.default_stream(0))
    assert start.elapsed_time(end) > 0


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_defaults(virtual_gpus):
    torch.set_default_device(1)
    assert nn.Linear(2, 2).weight.device == torch.get_default_device() == GPU
    with torch.device("meta"):
        assert torch.ones(1).is_meta
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    assert torch.zeros(1).device == torch.device("cuda:0")


def test_each_device_has_its_own_random_state(virtual_gpus):
    torch.manual_seed(0)
    host, other, own = torch.get_rng_state(), torch.cuda.get_rng_state(0), torch.cuda.get_rng_state(GPU)
    first = nn.functional.dropout(torch.ones(99, device=GPU))
    assert torch.equal(host, torch.get_rng_state()) and torch.equal(other, torch.cuda.get_rng_state(0))
    assert not torch.equal(first, nn.functional.dropout(torch.ones(99, device=GPU)))
    torch.cuda.set_rng_state(own, GPU)
    assert torch.equal(first, nn.functional.dropout(torch.ones(99, device=GPU)))
    generator = pickle.loads(pickle.dumps(torch.Generator(GPU).manual_seed(3)))
    assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
    assert (generator.device, generator.initial_seed()) == (GPU, 3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_draws_the_same_dropout(virtual_gpus, reentrant):
    x = torch.ones(99, device=GPU, requires_grad=True)
    out = checkpoint(
        lambda x: nn.functional.dropout(x) * torch.ones(99, device=x.device), x, use_reentrant=reentrant
    )
    out.sum().backward()
    assert torch.equal(x.grad, out)


def test_backward_sees_gradients_on_their_gpus(virtual_gpus):
    seen = []

    class Look(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            seen.append(grad.device)
            return grad * torch.ones(2, device=grad.device)

    layer = nn.Linear(2, 2).to(GPU)
    layer.weight.register_hook(lambda grad: seen.append(grad.device))
    layer.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.device))
    layer.register_full_backward_hook(lambda _, grads, __: seen.append(grads[0].device))
    x = torch.ones(2, device=GPU, requires_grad=True)
    Look.apply(layer(x)).to("cuda:0").square().sum().backward()
    assert seen == [GPU] * 4
    assert torch.autograd.grad(x.cpu().sum(), x)[0].device == GPU
    x.register_hook(lambda grad: grad * torch.ones(2))
    with pytest.raises(RuntimeError, match="cuda:1 and cpu"):
        x.sum().backward()


def test_threads_have_the_gpus_and_start_on_the_first(virtual_gpus):
    torch.cuda.set_device(1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: str(torch.ones(1).cuda().device)).result() == "cuda:0"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_results_stay_on_the_gpu(virtual_gpus, tmp_path):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    traced = torch.jit.trace(nn.Linear(2, 2).to(GPU), torch.ones(2, device=GPU))
    assert traced(torch.ones(2, device=GPU)).device == GPU
    torch.jit.save(traced, tmp_path / "traced.pt")
    assert torch.jit.load(tmp_path / "traced.pt", map_location=GPU).weight.device == GPU


def test_export_and_the_profiler_stay_on_the_cpu(virtual_gpus, capfd):
    model, x = nn.Linear(2, 2).to(GPU), torch.ones(2, device=GPU)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]) as profile:
        model(x)
    assert "aten::linear" in profile.key_averages().table(sort_by="cuda_time_total")
    assert "CUDA event" not in capfd.readouterr().err


def test_attention_runs_under_a_choice_of_cuda_kernel(virtual_gpus):
    query = torch.randn(1, 1, 4, 8, device=GPU)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert nn.functional.scaled_dot_product_attention(query, query, query).device == GPU


def test_activations_can_be_offloaded(virtual_gpus):
    x = torch.ones(2, device=GPU, requires_grad=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        loss = (x * x).sum()
    loss.backward()
    assert torch.equal(x.grad, 2 * x)


def test_safetensors_load_onto_the_device_asked_for(virtual_gpus, tmp_path):
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file({"w": torch.ones(2, device=GPU)}, path)
    assert safetensors.torch.load_file(path, device="cuda:1")["w"].device == GPU
    assert safetensors.torch.load_file(path, device=1)["w"].device == GPU
    with pytest.raises(RuntimeError, match="cuda:1 and cpu"):
        safetensors.torch.load_file(path)["w"] + torch.ones(2, device=GPU)


def test_a_file_from_a_larger_machine_needs_map_location(virtual_gpus, tmp_path):
    torch.save(torch.ones(1, device=GPU), tmp_path / "one.pt")
    virtual_gpus(1)
    with pytest.raises(RuntimeError, match=r"on CUDA device 1 but torch.cuda.device_count\(\) is 1"):
        torch.load(tmp_path / "one.pt")


def test_layers_in_a_plain_list_are_named(virtual_gpus):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = [nn.Linear(2, 2, bias=False)]

        def forward(self, x):
            return self.layers[0](x)

    with pytest.raises(RuntimeError, match=r"is Net.layers\[0\].weight and was made at .*nn.ModuleList"):
        Net().cuda()(torch.ones(1, 2).cuda())


def test_a_tensor_sent_to_another_process_keeps_its_gpu(virtual_gpus):
    assert pickle.loads(ForkingPickler.dumps(torch.ones(2, device=GPU))).device == GPU


def test_loader_with_workers_pins_its_batches(virtual_gpus):
    rows = torch.arange(12.0).view(6, 2)
    torch.cuda.set_device(1)
    batches = list(DataLoader(rows, batch_size=2, num_workers=2, pin_memory=True))
    assert all(batch.is_pinned() for batch in batches) and not rows.is_pinned()
    moved = torch.cat([batch.cuda(non_blocking=True) for batch in batches])
    assert torch.equal(moved, rows.to(GPU)) and not moved.is_pinned()


@pytest.mark.parametrize("fused", [False, True])
def test_autocast_with_a_scaler_gives_the_cpus_losses(virtual_gpus, fused):
    def losses(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)).to(device)
        x, y = torch.randn(6, 4).to(device), torch.randn(6, 2).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=fused)
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**20)
        found = []
        for _ in range(8):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16):
                out = model(x)
                loss = nn.functional.mse_loss(out, y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            found.append(loss.item())
        assert out.dtype == torch.float16 and scaler.get_scale() < 2.0**20 and found[-1] < found[0]
        return found

    assert losses(GPU) == losses(torch.device("cpu"))
