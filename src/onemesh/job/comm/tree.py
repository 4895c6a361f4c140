"""Send bytes point to point over gloo, along a tree in which no rank talks to more than a few others."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh.job.comm.call_log import Call

_FAN = 8
# Most objects fit one slot, with their length, and so take one message.
_SLOT = 1024


def neighbours(rank: int, size: int) -> tuple[int | None, list[int]]:
    """A rank's parent and children. A depth-first walk visits the ranks in their order."""
    children: list[int] = []
    stride = 1
    while stride < size and rank % (stride * _FAN) == 0:
        children += range(rank + stride, min(rank + stride * _FAN, size), stride)
        stride *= _FAN
    return (rank - rank % (stride * _FAN) if rank else None), children


class Channel:
    """Sends and receives the messages of one call. Their tag keeps those of different calls from pairing."""

    def __init__(self, group: Any, call: Call) -> None:
        self._group, self._call = group, call
        self._tag = zlib.crc32(f"{call.kind} {call.number} objects".encode()) >> 2 << 1

    def send(self, messages: Sequence[tuple[int, bytes]]) -> None:
        """Send each of some ranks its message."""
        works = []
        for rank, data in messages:
            whole = bytearray(len(data).to_bytes(8, "little"))
            whole += data
            whole += bytes(max(_SLOT - len(whole), 0))
            works.append(self._group.send([_tensor(whole, 0, _SLOT)], rank, self._tag))
            if len(whole) > _SLOT:
                works.append(self._group.send([_tensor(whole, _SLOT)], rank, self._tag + 1))
        self._call.wait(works)

    def expect(self, ranks: Sequence[int]) -> Callable[[], list[bytearray]]:
        """Start to receive a message from each of `ranks`. Call the result to wait for them."""
        slots = [bytearray(_SLOT) for _ in ranks]
        firsts = [
            self._group.recv([_tensor(slot)], rank, self._tag)
            for rank, slot in zip(ranks, slots, strict=True)
        ]

        def finish() -> list[bytearray]:
            self._call.wait(firsts)
            messages, rests = [], []
            for rank, slot in zip(ranks, slots, strict=True):
                length = int.from_bytes(slot[:8], "little")
                messages.append(slot[8 : 8 + length].ljust(length, b"\0"))
                if length > _SLOT - 8:
                    rests.append(self._group.recv([_tensor(messages[-1], _SLOT - 8)], rank, self._tag + 1))
            self._call.wait(rests)
            return messages

        return finish


def _tensor(memory: bytearray, offset: int = 0, count: int = -1) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8, offset=offset, count=count)
