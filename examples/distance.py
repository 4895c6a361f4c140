"""Print the relative distance between the weights in two safetensors files."""

import sys

import torch
from safetensors.torch import load_file

first, second = (
    torch.cat(
        [
            tensor.double().flatten()
            for _, tensor in sorted(load_file(path).items())
            if tensor.is_floating_point()
        ]
    )
    for path in sys.argv[1:]
)
print(f"relative distance between the weights: {(first - second).norm() / first.norm():.1e}")
