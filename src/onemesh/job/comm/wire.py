"""Objects as bytes for other ranks: signed pickles if the ranks share a secret, and else plain data.

Whoever reaches the job's ports can pose as a rank, so no rank unpickles what is not signed.
"""

import hashlib
import hmac
import pickle
from collections.abc import Callable
from typing import Any

import torch

from onemesh._util import packing
from onemesh._util.wording import name_ranks
from onemesh.errors import RankError
from onemesh.job.comm import plain_data, secret

_SIGNATURE = 32  # bytes
_key: bytes | None = None


def agree(exchange: Callable[[Any], list[Any]]) -> None:
    """Switch to signed pickles if all ranks have one secret. `exchange` all-gathers a string."""
    global _key
    given, _key = secret.given(), None
    found = given or secret.stored()
    key = None if found is None else hashlib.sha256(found).digest()
    # Copying this digest gains a stranger nothing, since each message needs the key itself.
    mine = key and hmac.digest(key, b"mark", "sha512").hex()
    others = [rank for rank, digest in enumerate(exchange(mine)) if digest != mine]
    if others and given:
        raise RankError(
            f"all ranks must have the same {secret.VARIABLE}, but it is another, or not set, on "
            f"{name_ranks(others)}",
            hint=f"export it on every machine; mpirun needs `-x {secret.VARIABLE}`",
        )
    _key = None if others else key


def dumps(value: Any, pickler: Callable[[Any], bytes] = pickle.dumps) -> bytes:
    if _key is None:
        return plain_data.dumps(value)
    data = pickler(value)
    return hmac.digest(_key, data, "sha256") + data


def loads(data: bytes | bytearray, unpickler: Callable[[Any], Any] = pickle.loads) -> Any:
    if _key is None:
        return plain_data.loads(data)
    body = memoryview(data)[_SIGNATURE:]
    if not hmac.compare_digest(data[:_SIGNATURE], hmac.digest(_key, body, "sha256")):
        raise RankError(
            "a message from another rank is not signed with the job's secret, and was not read",
            hint="something else than this job's ranks reaches its ports; use a private network",
        )
    return unpickler(body)


def pack(value: Any, device: torch.device | str = "cpu") -> tuple[bytes, packing.Flats]:
    """`packing.pack`, for bytes that travel inside a message, whose signature covers them."""
    return packing.pack(value, device, None if _key else plain_data.dumps)


def unpack(data: bytes, flats: packing.Flats) -> Any:
    return packing.unpack(data, flats, None if _key else plain_data.loads)
