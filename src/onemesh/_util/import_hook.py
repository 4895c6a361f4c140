"""Act on a library when it is imported. Imports no torch."""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def when_imported(name: str, act: Callable[[Any], None]) -> None:
    """Call `act(module)` now, or as soon as the module has been imported."""
    if sys.modules.get(name) is not None:
        act(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, act))


class _Finder:
    def __init__(self, name: str, act: Callable[[Any], None]) -> None:
        self._name, self._act, self._searching = name, act, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.origin is not None:
            load = spec.loader.exec_module

            def load_and_act(module: Any) -> None:
                load(module)
                if module.__name__ == name:  # a loader may serve many modules, as pytest's does
                    self._act(module)

            spec.loader.exec_module = load_and_act
        return spec
