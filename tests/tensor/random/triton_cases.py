"""The Triton kernel against `noise.py`. As a script it takes `compare DEVICE` or `compile`."""

import sys

import torch
from onemesh.step.rows import fused, noise
from onemesh.step.rows.noise import Piece, Rows

PIECES = [
    ((), Piece(1)),
    ((300,), Piece(2**63 - 1, (), Rows(0, 2**40 + 7, 5, 20))),
    ((40, 130), Piece(3, (), Rows(None, 2**41))),
    ((3, 12, 5), Piece(4, (0, 24), Rows(1, 2**40 + 9, 2, 3))),
    ((1, 2, 9, 9), Piece(5, (0, 0, 0, 700), Rows(2, 2**40 + 700, 9))),
    ((2, 1, 3, 2, 2, 4), Piece(6, (1, 0, 2, 0, 5, 0))),
]


def compare(device):
    assert fused.works(torch.device(device))
    for shape, piece in PIECES:
        table = torch.tensor(fused.encode(piece, len(shape)), device=device)
        for kernel in fused.Fused(piece), fused.Fused(Piece(0), table):
            assert torch.equal(kernel.bits(shape, device, 2).cpu(), piece.bits(shape, "cpu", 2))
            assert torch.equal(kernel.below(-5, shape, device).cpu(), piece.below(-5, shape, "cpu").bool())
        kernel = fused.Fused(piece)
        # The interpreter rounds to bfloat16 otherwise than a GPU does.
        for dtype in (torch.float32, torch.float64, torch.float16, *[torch.bfloat16] * (device != "cpu")):
            expected = noise.uniform(piece, shape, dtype, "cpu")
            assert torch.equal(noise.uniform(kernel, shape, dtype, device).cpu(), expected)
            x = torch.randn(shape).to(dtype)
            (out, mask), kept = (
                kernel.dropout(x.to(device), 0.1),
                piece.below(noise.threshold(0.9), shape, "cpu"),
            )
            assert torch.equal(mask.cpu(), kept.bool())
            assert torch.equal(out.cpu(), (x * kept.bool()).mul_(1 / 0.9))
        normal = noise.normal(kernel, shape, torch.float32, device).cpu()
        torch.testing.assert_close(
            normal, noise.normal(piece, shape, torch.float32, "cpu"), rtol=1e-5, atol=0
        )


def compile_for_gpus():
    import triton
    from onemesh.step.rows.triton_noise import fill
    from triton.backends.compiler import GPUTarget

    kinds = {
        "dropout": {"out": "*bf16", "mask": "*u1", "source": "*bf16"},
        "below": {"out": "*u1", "mask": "*u1", "table": "*i64"},
        "grid": {"out": "*fp32"},
        "bits": {"out": "*i32"},
    }
    for (kind, pointers), capability in [
        *((each, 90) for each in kinds.items()),
        (next(iter(kinds.items())), 80),
    ]:
        constants = {name: None for name in fill.arg_names[:4] if name not in pointers}
        constants |= {"KIND": kind, "DIMS": 4, "LINES": 32, "COLUMNS": 128}
        signature = {each.name: each.annotation_type or "i32" for each in fill.params}
        signature |= pointers | dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(fill, signature, constants)
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        assert f"sm_{capability}" in compiled.asm["ptx"]
        assert compiled.asm["cubin"]


if __name__ == "__main__":
    compare(sys.argv[2]) if sys.argv[1] == "compare" else compile_for_gpus()
