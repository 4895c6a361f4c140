"""Tell a user of `onemesh run` that a script for one device divides nothing. Imports no torch."""

import os
import sys
from typing import Any

from onemesh._util.import_hook import when_imported


def message(ranks: int, command: str) -> str:
    return (
        f"nothing is divided: this script is for one device, so each of the {ranks} ranks trains its own "
        f"whole copy. `{command}` trains one model on all of them, with the script unchanged."
    )


def watch(source: str) -> None:
    """In a rank of `onemesh run`: print `message` if the first backward pass finds no process group."""
    ranks = int(os.environ["WORLD_SIZE"])

    def wrap(torch: Any) -> None:
        from onemesh._torch import autograd, compiler
        from onemesh._torch.patches import Patches

        def first(engine: Any, *args: Any, **kwargs: Any) -> Any:
            patches.close()
            if not torch.distributed.is_initialized():
                print(f"onemesh: {message(ranks, f'onemesh spread -n {ranks}')}", file=sys.stderr, flush=True)
            return engine(*args, **kwargs)

        autograd.wrap_engine(patches := Patches(), compiler.except_while_tracing(first))

    # One that reads its rank may well want a training of its own on each.
    if os.environ["RANK"] == "0" and ranks > 1 and "RANK" not in source and "onemesh" not in source:
        when_imported("torch", wrap)
