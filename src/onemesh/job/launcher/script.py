"""A script or a module, run as `python` would run it."""

import builtins
import contextlib
import difflib
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onemesh.errors import InvalidArgumentError, NotFoundError

_LARGEST = 64 << 20  # bytes
_LONGEST_NAME = 4096  # as for a path on Linux


@dataclass(frozen=True)
class Script:
    """What stands after `python` on a command line.

    Attributes:
        name: The path of a script, or the name of a module.
        args: Its arguments.
        module: Whether `name` is a module's, as after `-m`.

    Raises:
        NotFoundError: There is no such script or module.
    """

    name: str
    args: Sequence[str] = ()
    module: bool = False

    def __post_init__(self) -> None:
        if len(self.name) > _LONGEST_NAME:
            raise InvalidArgumentError(
                f"a script's name may have {_LONGEST_NAME} characters, but this has {len(self.name)}"
            )
        if os.path.exists(path := self._locate()) and not os.path.isfile(path):
            raise InvalidArgumentError(
                f"expected a script, but {self.name} is a pipe or a device, which only one rank could read",
                hint="save the script in a file",
            )
        if os.path.isfile(path) and os.path.getsize(path) > _LARGEST:
            raise InvalidArgumentError(
                f"a script may have {_LARGEST >> 20} MiB, but {self.name} has {os.path.getsize(path) >> 20}",
                hint="the script comes first, and the files that it reads come after it",
            )

    def source(self) -> str:
        """The script's text, where it can be read without running anything."""
        with contextlib.suppress(OSError):
            return Path(self._locate()).read_text(errors="replace")
        return ""

    def run(self) -> None:
        """Make this process the script's: it becomes `__main__`, with its `sys.argv` and `sys.path[0]`."""
        main = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __cached__=None)
        path = self._locate()
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = os.getcwd() if self.module else os.path.dirname(os.path.realpath(path))
        sys.argv = [self.name, *self.args]
        sys.modules["__main__"] = main
        if self.module:
            spec = importlib.util.find_spec(self.name)
            if spec is not None and spec.submodule_search_locations is not None:
                spec = importlib.util.find_spec(f"{self.name}.__main__")
            if spec is None or not hasattr(spec.loader, "get_code"):
                raise NotFoundError(f"the module {self.name!r} has no code to run")
            code = spec.loader.get_code(spec.name)  # type: ignore[union-attr]
            sys.argv[0] = spec.origin or self.name
            vars(main).update(
                __file__=spec.origin, __spec__=spec, __package__=spec.parent, __loader__=spec.loader
            )
        else:
            code = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
            vars(main).update(
                __file__=path, __loader__=importlib.machinery.SourceFileLoader("__main__", path)
            )
        exec(code, vars(main))

    def _locate(self) -> str:
        return self._locate_module() if self.module else self._locate_file()

    def _locate_file(self) -> str:
        path = os.path.abspath(self.name)
        if os.path.isdir(path):
            if not os.path.isfile(inner := os.path.join(path, "__main__.py")):
                raise InvalidArgumentError(
                    f"expected a script, but {self.name} is a folder without __main__.py"
                )
            return inner
        if os.path.exists(path):
            return path
        folder, name = os.path.split(self.name)
        nearby = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
        if name.startswith("python") and not name.endswith(".py"):
            hint = "leave out `python`: the script comes right after the options"
        elif close := difflib.get_close_matches(
            name, [other for other in nearby if other.endswith(".py")], 1
        ):
            hint = f"did you mean {os.path.join(folder, close[0])}?"
        else:
            hint = f"paths start at {os.getcwd()}; for a module, write `-m name`"
        raise NotFoundError(f"there is no script {self.name}", hint=hint)

    def _locate_module(self) -> str:
        """Its file, found without importing its packages: they are the ranks' to import."""
        paths: list[str] | None = [os.getcwd(), *sys.path]
        parts = [*self.name.split("."), "__main__"]
        for index, part in enumerate(parts):
            finders = (pkgutil.get_importer(path) for path in paths or ())
            specs = [spec for finder in finders if finder and part and (spec := finder.find_spec(part))]
            if index == 0 and not specs and part.isidentifier():  # an editable install has its own finder
                specs = [spec] if (spec := importlib.util.find_spec(part)) else []
            if not specs:
                break
            spec = next((spec for spec in specs if spec.loader), None)
            if spec and spec.submodule_search_locations is None and index >= len(parts) - 2:
                return spec.origin or ""
            paths = [
                path for one in ([spec] if spec else specs) for path in one.submodule_search_locations or ()
            ]
        raise NotFoundError(
            f"there is no module {self.name!r} to run",
            hint="give its name as `import` takes it, without `.py`; a package needs a __main__.py",
        )
