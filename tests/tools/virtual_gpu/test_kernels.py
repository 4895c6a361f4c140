"""What CUDA's kernels refuse and allow. The tables run on a virtual GPU, and on a real one."""

import contextlib
import re
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence

import onemesh as om
from onemesh.tools.virtual_gpu import cuda_kernels, nccl_groups

LONG, HALF = (
    "not implemented for '(Long|Byte)'",
    "not implemented for 'Half'|Low precision|Half|either float or double",
)
TWICE = "derivative for .*attention_backward is not implemented"


def gpu(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="cuda")


def long(*shape):
    return gpu(*shape, dtype=torch.int64)


def half(*shape):
    return gpu(*shape, dtype=torch.float16)


def within(context, function):
    with context:
        return function()


def penalty(function, x):
    (grad,) = torch.autograd.grad(function(x.requires_grad_()).square().sum(), x, create_graph=True)
    grad.square().sum().backward()
    return x.grad


def attend(x, **options):
    return F.scaled_dot_product_attention(x, x, x, **options)


def self_attention(x):
    return nn.MultiheadAttention(16, 2).cuda()(x, x, x, need_weights=False)[0]


def recur(kind=nn.LSTM, train=True, pack=False):
    x = pack_padded_sequence(gpu(3, 2, 4), [3, 2]) if pack else gpu(3, 2, 4)
    layer = kind(4, 4).cuda().train(train)
    out = layer(x)[0]
    (out.data if pack else out).sum().backward()
    return layer.weight_hh_l0.grad


def scaled_step(dtype, enabled=True):
    weight, scaler = nn.Parameter(gpu(2, dtype=dtype)), torch.amp.GradScaler(enabled=enabled)
    scaler.scale(weight.sum()).backward()
    scaler.step(torch.optim.SGD([weight]))
    return weight.grad


def flash(x, *others, **options):
    return within(sdpa_kernel([SDPBackend.FLASH_ATTENTION, *others]), lambda: attend(x, **options))


def cudnn_off():
    return torch.backends.cudnn.flags(enabled=False)


WHOLE_NUMBERS = {
    "mm": lambda: long(2, 2) @ long(2, 2),
    "addmm": lambda: F.linear(long(2, 2), long(2, 2), long(2)),
    "addbmm": lambda: torch.addbmm(long(2, 2), long(2, 2, 2), long(2, 2, 2)),
    "bmm": lambda: torch.einsum("bij,bjk->bik", long(2, 2, 2), long(2, 2, 2)),
    "baddbmm": lambda: torch.baddbmm(long(2, 2, 2), long(2, 2, 2), long(2, 2, 2)),
    "_trilinear": lambda: F.bilinear(long(2, 2), long(2, 2), long(2, 2, 2)),
    "mv": lambda: long(2, 2) @ long(2),
    "addmv": lambda: torch.addmv(long(2), long(2, 2), long(2)),
    "dot": lambda: torch.inner(long(2), long(2)),
    "vdot": lambda: torch.vdot(long(2), long(2)),
    "convolution": lambda: F.conv2d(long(1, 1, 3, 3), long(1, 1, 2, 2)),
    "avg_pool2d": lambda: F.avg_pool1d(long(1, 1, 4), 2),
    "avg_pool3d": lambda: F.avg_pool3d(long(1, 1, 2, 2, 2), 2),
    "max_pool2d_with_indices": lambda: F.max_pool2d(long(1, 1, 2, 2), 2),
    "max_pool3d_with_indices": lambda: F.max_pool3d(long(1, 1, 2, 2, 2), 2),
    "upsample_bilinear2d": lambda: F.interpolate(long(1, 1, 2, 2).byte(), 4, mode="bilinear"),
    "upsample_bicubic2d": lambda: F.interpolate(long(1, 1, 2, 2).byte(), 4, mode="bicubic"),
    "_upsample_bilinear2d_aa": lambda: F.interpolate(
        long(1, 1, 4, 4).byte(), 2, mode="bilinear", antialias=True
    ),
}


def in_half(name):
    """Under autocast, since the CPU's widens most of these."""
    function = getattr(torch.linalg, name[7:]) if name.startswith("linalg_") else getattr(torch, name)
    x = torch.eye(2, dtype=torch.float16, device="cuda")
    more = (x,) if re.search("solve|lstsq|igamma", name) else (0.5,) if name == "quantile" else ()
    with torch.autocast("cuda", torch.float16):
        return function(x, *more, **({"upper": True} if "triangular" in name else {}))


REFUSED = {
    **{f"{name} of whole numbers": (call, LONG) for name, call in WHOLE_NUMBERS.items()},
    **{f"{name} in half": (lambda name=name: in_half(name), HALF) for name in cuda_kernels.NO_HALF.split()},
    "histogram": (lambda: torch.histogram(gpu(4), 2), "with arguments from the 'CUDA' backend"),
    "histogramdd": (lambda: torch.histogramdd(gpu(4, 1), [2]), "with arguments from the 'CUDA' backend"),
    "half FFT of 6": (lambda: torch.fft.rfft(half(2, 6)), r"powers of two .* size of\[6\]"),
    "half FFT padded to 12": (lambda: torch.fft.fft(half(2, 8), 12), r"powers of two .* size of\[12\]"),
    "half FFT over 2 dims": (lambda: torch.fft.rfft2(half(3, 8)), r"powers of two .* size of\[3, 8\]"),
    "half FFT under autocast": (
        lambda: within(torch.autocast("cuda"), lambda: torch.fft.rfft(gpu(6, 2) @ gpu(2, 2), dim=0)),
        "powers of two",
    ),
    "bfloat16 FFT": (lambda: torch.fft.fft(half(8).bfloat16()), "Unsupported dtype BFloat16"),
    "a scaler on bfloat16": (lambda: scaled_step(torch.bfloat16), "not implemented for 'BFloat16'"),
    "flash in float32": (lambda: flash(gpu(1, 2, 4, 8)), "No available kernel"),
    "flash with a mask": (lambda: flash(half(1, 2, 4, 8), attn_mask=half(4, 4)), "No available kernel"),
    "LSTM in eval mode": (lambda: recur(train=False), "can only be called in training mode"),
    "packed GRU in eval mode": (lambda: recur(nn.GRU, False, True), "can only be called in training mode"),
    "LSTM twice": (lambda: penalty(lambda x: nn.LSTM(4, 4).cuda()(x)[0], gpu(3, 2, 4)), "Double backwards"),
    "attention twice": (lambda: penalty(lambda x: attend(x, dropout_p=0.1), gpu(1, 2, 4, 8)), TWICE),
    "half attention twice": (lambda: penalty(attend, half(1, 2, 4, 8)), TWICE),
    "MultiheadAttention twice": (lambda: penalty(self_attention, gpu(4, 2, 16)), TWICE),
}
# What is allowed, and the dtype of its result.
ALLOWED = {
    "einsum that sums nothing": (lambda: torch.einsum("i,j->ij", long(2), long(2)), torch.int64),
    "whole numbers on the CPU": (lambda: long(2, 2).cpu() @ long(2, 2).cpu(), torch.int64),
    "half FFT of 8": (lambda: torch.fft.rfft(half(3, 8)), torch.complex32),
    "half FFT cut to 4": (lambda: torch.fft.rfft(half(3, 6), n=4), torch.complex32),
    "half FFT and back": (lambda: torch.fft.irfft(torch.fft.rfft(half(3, 8))), torch.float16),
    "half avg_pool3d": (lambda: F.avg_pool3d(half(1, 1, 2, 2, 2), 2), torch.float16),
    "half multi_margin_loss": (lambda: F.multi_margin_loss(half(2, 3), long(2)), torch.float16),
    "half multilabel_margin_loss": (lambda: F.multilabel_margin_loss(half(2, 3), long(2, 3)), torch.float16),
    "a scaler that is off": (lambda: scaled_step(torch.bfloat16, enabled=False), torch.bfloat16),
    "flash or efficient": (lambda: flash(gpu(1, 2, 4, 8), SDPBackend.EFFICIENT_ATTENTION), torch.float32),
    "LSTM in training mode": (recur, torch.float32),
    "packed GRU in training mode": (lambda: recur(nn.GRU, True, True), torch.float32),
    "LSTM in eval mode without cuDNN": (
        lambda: within(cudnn_off(), lambda: recur(train=False)),
        torch.float32,
    ),
    "GRU twice without cuDNN": (
        lambda: within(cudnn_off(), lambda: penalty(lambda x: nn.GRU(4, 4).cuda()(x)[0], gpu(3, 2, 4))),
        torch.float32,
    ),
    "attention twice, by plain operators": (
        lambda: within(sdpa_kernel(SDPBackend.MATH), lambda: penalty(attend, gpu(1, 2, 4, 8))),
        torch.float32,
    ),
    "float64 attention twice": (lambda: penalty(attend, gpu(1, 2, 4, 8).double()), torch.float64),
    "attention twice, with heads of 6": (lambda: penalty(attend, gpu(1, 2, 4, 6)), torch.float32),
    "a graph of attention's backward": (
        lambda: torch.autograd.grad(
            attend(x := gpu(1, 2, 4, 8).requires_grad_()).sum(), x, create_graph=True
        )[0],
        torch.float32,
    ),
}


def back(function, *shape):
    return lambda: function(gpu(*shape).requires_grad_()).sum().backward()


def ctc(x):
    return F.ctc_loss(x.log_softmax(-1), long(1, 2), [4], [2])


NONDETERMINISTIC = {
    "avg_pool3d_backward": back(lambda x: F.avg_pool3d(x, 2), 1, 1, 2, 2, 2),
    "_adaptive_avg_pool2d_backward": back(lambda x: F.adaptive_avg_pool2d(x, 2), 1, 1, 3, 3),
    "_adaptive_avg_pool3d_backward": back(lambda x: F.adaptive_avg_pool3d(x, 2), 1, 1, 3, 3, 3),
    "adaptive_max_pool2d_backward": back(lambda x: F.adaptive_max_pool2d(x, 2), 1, 1, 3, 3),
    "fractional_max_pool2d_backward": back(lambda x: F.fractional_max_pool2d(x, 2, 1), 1, 1, 3, 3),
    "fractional_max_pool3d_backward": back(lambda x: F.fractional_max_pool3d(x, 2, 1), 1, 1, 3, 3, 3),
    "upsample_linear1d_backward": back(lambda x: F.interpolate(x, 6, mode="linear"), 1, 1, 4),
    "upsample_bicubic2d_backward": back(lambda x: F.interpolate(x, 6, mode="bicubic"), 1, 1, 4, 4),
    "reflection_pad1d_backward": back(lambda x: F.pad(x, (1, 1), "reflect"), 1, 1, 4),
    "reflection_pad3d_backward": back(lambda x: F.pad(x, (1,) * 6, "reflect"), 1, 1, 2, 2, 2),
    "grid_sampler_2d_backward": back(lambda x: F.grid_sample(x, x, align_corners=False), 1, 1, 2, 2),
    "grid_sampler_3d_backward": back(lambda x: F.grid_sample(x, x, align_corners=False), 1, 1, 2, 2, 3),
    "_ctc_loss_backward": back(ctc, 4, 1, 3),
    "nll_loss2d_forward": lambda: F.cross_entropy(gpu(1, 3, 2, 2), long(1, 2, 2)),
    "bincount": lambda: torch.bincount(long(2), gpu(2)),
    "median.dim_values": lambda: gpu(3).median(0),
}
DETERMINISTIC = {
    "a pool down to one": back(lambda x: F.adaptive_avg_pool2d(x, 1), 1, 1, 3, 3),
    "bilinear interpolation": back(lambda x: F.interpolate(x, 6, mode="bilinear"), 1, 1, 4, 4),
    "a loss for each pixel": lambda: F.cross_entropy(gpu(1, 3, 2, 2), long(1, 2, 2), reduction="none"),
    "bincount without weights": lambda: torch.bincount(long(2)),
    "a pool on the CPU": back(lambda x: F.adaptive_avg_pool2d(x.cpu(), 2), 1, 1, 3, 3),
}


@contextlib.contextmanager
def deterministic(**options):
    torch.use_deterministic_algorithms(True, **options)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class Rules:
    @pytest.mark.parametrize("name", REFUSED)
    def test_refused(self, name):
        call, text = REFUSED[name]
        with pytest.raises(RuntimeError, match=text):
            call()

    @pytest.mark.filterwarnings("ignore:ComplexHalf")
    @pytest.mark.parametrize("name", ALLOWED)
    def test_allowed(self, name):
        call, dtype = ALLOWED[name]
        assert call().dtype == dtype

    @pytest.mark.parametrize("name", cuda_kernels.NONDETERMINISTIC)
    def test_no_deterministic_form(self, name):
        call, text = NONDETERMINISTIC[name], "does not have a deterministic implementation"
        call()
        with deterministic(), pytest.raises(RuntimeError, match=text):
            call()
        with deterministic(warn_only=True), pytest.warns(UserWarning, match=text):
            call()

    @pytest.mark.parametrize("name", DETERMINISTIC)
    def test_deterministic_form(self, name):
        with deterministic(warn_only=True), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            DETERMINISTIC[name]()
        assert not [warning for warning in caught if "deterministic" in str(warning.message)]


@pytest.fixture(scope="class")
def virtual():
    with om.testing.virtual_gpus(1):
        yield


@pytest.mark.usefixtures("virtual")
class TestVirtual(Rules):
    pass


@pytest.mark.gpu
class TestReal(Rules):
    def test_a_non_blocking_copy_arrives_late(self):
        host, x = torch.zeros(1, pin_memory=True), gpu(1)
        torch.cuda._sleep(10**9)
        host.copy_(x, non_blocking=True)
        early = host.item()
        x.item()
        assert (early, host.item()) == (0, 1)

    def test_what_nccl_refuses(self):
        torch.distributed.init_process_group(
            "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        try:
            check_nccl()
        finally:
            torch.distributed.destroy_process_group()


def check_nccl():
    dist = torch.distributed
    for dtype in nccl_groups.NCCL_DTYPES:
        dist.broadcast(gpu(2, dtype=dtype), 0)
    with pytest.raises(TypeError, match="not supported for NCCL process group: Short"):
        dist.all_reduce(gpu(2, dtype=torch.int16))
    with pytest.raises(ValueError, match=r"Cannot use ReduceOp\.BOR with NCCL"):
        dist.all_reduce(long(2), dist.ReduceOp.BOR)
    assert [device.type for device in dist.group.WORLD._device_types] == ["cuda"]


def test_what_nccl_refuses(virtual_gpus):
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        check_nccl()
    finally:
        torch.distributed.destroy_process_group()


def test_nccls_dtypes_are_those_in_torchs_header():
    header = Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d/NCCLUtils.hpp"
    table = header.read_text().partition("ncclDataType = {")[2].partition("};")[0]
    assert set(re.findall(r"at::k(\w+)", table)) == {
        cuda_kernels.cpp_name(dtype) for dtype in nccl_groups.NCCL_DTYPES
    }


def test_every_kernel_without_whole_numbers_has_an_example():
    assert WHOLE_NUMBERS.keys() == cuda_kernels.NO_WHOLE_NUMBERS.keys()


def into_pinned(x):
    return torch.empty(2, pin_memory=True).copy_(x, non_blocking=True)


def sent(x):
    return x.to("cpu", non_blocking=True)


def after(wait):
    def read(x):
        host = sent(x)
        wait(x)
        return host.sum()

    return read


def waits_for(when):
    def read(x):
        event = torch.cuda.Event()
        event.record()
        host = sent(x)
        if when == "later":
            event.record()
        event.synchronize()
        return host.tolist()

    return read


EARLY = {
    "a sum": lambda x: sent(x).sum(),
    "NumPy": lambda x: sent(x).numpy(),
    "a pinned buffer": lambda x: into_pinned(x)[0].item(),
    "after more work on the GPU": after(lambda x: x @ x),
    "after an earlier event": waits_for("earlier"),
}
IN_TIME = {
    "never read": lambda x: (sent(x).shape, sent(x)[:1].detach(), torch.zeros_like(sent(x))),
    "sent back": lambda x: sent(x).to("cuda", non_blocking=True).sum(),
    "pageable memory": lambda x: torch.empty(2).copy_(x, non_blocking=True).sum(),
    "after synchronize": after(lambda x: torch.cuda.synchronize()),
    "after the stream": after(lambda x: torch.cuda.current_stream().synchronize()),
    "after a later event": waits_for("later"),
    "after item": after(lambda x: x.sum().item()),
    "after a blocking copy": after(lambda x: x.cpu()),
    "after a mask": after(lambda x: x[x > 0]),
}


def test_a_non_blocking_copy_that_is_read_too_early_is_named(virtual_gpus):
    found = {}
    for name, read in (EARLY | IN_TIME).items():
        with om.testing.virtual_gpus(1) as gpus:
            read(gpu(2))
        found[name] = [finding.kind for finding in gpus.findings]
    assert found == {name: ["early-read"] * (name in EARLY) for name in found}
