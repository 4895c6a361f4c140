"""Check at the start that all machines run the same Python, torch and onemesh."""

import functools
import importlib.metadata
import json
import socket
import sys
from collections.abc import Sequence

import torch
import torch.distributed as dist

from onemesh._util.wording import name_ranks
from onemesh.errors import RankError


@functools.cache
def onemesh_version() -> str:
    try:
        return importlib.metadata.version("onemesh")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def mine() -> dict[str, str]:
    # Patch releases of Python agree in all that ranks send each other.
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return {"Python": python, "torch": str(torch.__version__), "onemesh": onemesh_version()}


def compare(store: dist.Store, rank: int, size: int) -> None:
    """Raise on all ranks if their versions differ. Only rank 0 reads them all."""
    store.set(f"versions/{rank}", json.dumps([socket.gethostname(), [rank], mine()]))
    if rank == 0:
        members = store.multi_get([f"versions/{other}" for other in range(size)])
        store.set("versions", json.dumps(differences(list(map(json.loads, members)))))
    refuse(json.loads(store.get("versions")))


def refuse(found: list[str]) -> None:
    """Raise if `differences` has found any."""
    if found:
        raise RankError(
            "all ranks need the same versions, but " + "; and ".join(found),
            hint="install the same packages on every machine; `onemesh doctor` shows what each has",
        )


def differences(members: list[tuple[str, Sequence[int], dict[str, str]]]) -> list[str]:
    """A sentence for each package whose versions differ, from each member's host, ranks and versions."""
    found = []
    for package in members[0][2]:
        holders: dict[str | None, list[tuple[str, Sequence[int]]]] = {}
        for host, ranks, versions in reversed(members):
            holders.setdefault(versions.get(package), []).append((host, ranks))
        parts = []
        for version, having in sorted(holders.items(), key=lambda item: len(item[1])):  # the rarest first
            hosts = sorted({host for host, _ in having})
            names = ", ".join(hosts) if len(hosts) <= 4 else f"{len(hosts)} machines"
            parts.append(f"{version} on {names} ({name_ranks([r for _, ranks in having for r in ranks])})")
        if len(parts) > 1:
            found.append(f"{package} is " + " and ".join(parts))
    return found
