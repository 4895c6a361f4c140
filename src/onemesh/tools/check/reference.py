"""What one rank computed in each step, on disk for the runs that follow it."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file


@dataclass(frozen=True)
class Piece:
    """A tensor, and the rows of the global batch that it was computed from: 0 if those are all."""

    values: torch.Tensor
    start: int = 0
    rows: int = 0


class Reference:
    """Pieces and plain values by name, in one pair of files per step. Each microbatch adds a piece."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[str, torch.Tensor] = {}
        self._pieces: dict[str, list[tuple[str, int, int]]] = defaultdict(list)
        self._values: dict[str, Any] = {}
        self._file: Any = None

    def add(self, name: str, piece: Piece) -> None:
        slot = str(len(self._tensors))
        self._tensors[slot] = piece.values.detach().to("cpu", copy=True).contiguous()
        self._pieces[name].append((slot, piece.start, piece.rows))

    def note(self, name: str, value: Any) -> None:
        self._values[name] = value

    def write(self, step: int) -> None:
        save_file(self._tensors, self._folder / f"{step}.safetensors")
        (self._folder / f"{step}.json").write_text(json.dumps([self._pieces, self._values]))
        self._tensors, self._pieces, self._values = {}, defaultdict(list), {}

    def open(self, step: int) -> bool:
        """Turn to a step; False if the reference ends before it."""
        path = self._folder / f"{step}.json"
        self._pieces, self._values = json.loads(path.read_text()) if path.exists() else ({}, {})
        self._file = safe_open(path.with_suffix(".safetensors"), "pt") if path.exists() else None
        return self._file is not None

    def pieces(self, name: str) -> list[Piece]:
        return [Piece(self._file.get_tensor(slot), *rows) for slot, *rows in self._pieces.get(name, ())]

    def value(self, name: str) -> Any:
        return self._values.get(name)
