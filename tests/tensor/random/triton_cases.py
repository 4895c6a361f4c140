"""The Triton kernel against `noise.py`. As a script it takes `compare DEVICE` or `compile`."""

import sys

import torch

from onemesh.tensor.random import fused, noise
from onemesh.tensor.random.noise import Piece

PIECES = [
    ((), Piece(1)),
    ((300,), Piece(2**63 - 1, (2**40 + 7,))),
    ((40, 130), Piece(3, (2**41, 0))),
    ((3, 12, 5), Piece(4, (0, 24, 3))),
    ((1, 2, 9, 9), Piece(5, (0, 0, 700, 700))),
    ((2, 1, 3, 2, 2, 4), Piece(6, (1, 0, 2, 0, 5, 0))),
]


def compare(device):
    assert fused.works(torch.device(device))
    fused._MOST_LISTED = 200
    for shape, piece in PIECES:
        kernel = fused.Fused(piece)
        assert torch.equal(kernel.bits(shape, device, 2).cpu(), piece.bits(shape, "cpu", 2))
        assert torch.equal(kernel.below(-5, shape, device).cpu(), piece.below(-5, shape, "cpu").bool())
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


def compiled(kernel, types, constants, capability):
    """The number of its instructions. Pointers and the last dim are aligned, as they mostly are."""
    import triton
    from triton.backends.compiler import GPUTarget

    signature = {each.name: each.annotation_type or "i32" for each in kernel.params}
    signature |= types | dict.fromkeys(constants, "constexpr")
    aligned = [name for name in kernel.arg_names if name in types or name == "columns"]
    hints = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    source = triton.compiler.ASTSource(kernel, signature, constants, hints)
    result = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert f"sm_{capability}" in result.asm["ptx"]
    return sum(line.rstrip().endswith(";") for line in result.asm["sass"].splitlines())


def compile_for_gpus():
    from onemesh.tensor.random.triton_noise import fill, hash_lines

    kinds = {
        "dropout": {"out": "*bf16", "mask": "*u1", "source": "*bf16"},
        "below": {"out": "*u1", "mask": "*u1"},
        "grid": {"out": "*fp32"},
        "bits": {"out": "*i32"},
    }
    counts = {"lines": compiled(hash_lines, {"words": "*i64"}, {"DIMS": 4, "LINES": 128}, 90)}
    for kind, capability in [*((kind, 90) for kind in kinds), ("dropout", 80)]:
        constants = {name: None for name in fill.arg_names[:3] if name not in kinds[kind]}
        constants |= {"KIND": kind, "LISTED": True, "LINES": 32, "COLUMNS": 128}
        counts[kind, capability] = compiled(fill, kinds[kind] | {"words": "*i64"}, constants, capability)
    assert 100 < min(counts.values()) <= max(counts.values()) < 1000, counts  # for 32 elements


if __name__ == "__main__":
    compare(sys.argv[2]) if sys.argv[1] == "compare" else compile_for_gpus()
