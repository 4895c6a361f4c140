"""What a rank changes in torch.distributed, at once, or when its script imports torch."""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def prepare(host: str, port: int, size: int) -> None:
    """The launcher holds the store for `size` ranks at that address."""

    def apply() -> None:
        from onemesh._torch import store

        store.meet_at(host, port, size)
        store.keep_groups()

    if "torch" in sys.modules:
        apply()
    else:
        sys.meta_path.insert(0, _AfterTorch(apply))


class _AfterTorch:
    """An import hook."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then, self._searching = then, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_apply(module: Any) -> None:
                load(module)
                sys.meta_path.remove(self)
                self._then()

            spec.loader.exec_module = load_and_apply
        return spec
