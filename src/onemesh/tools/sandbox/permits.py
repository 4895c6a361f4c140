"""What a script may change for real: what `--write` names, and libraries' caches of downloads."""

import importlib.util
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from onemesh._util import callsite


def is_under(path: str, roots: Iterable[str]) -> bool:
    """Whether a path or URL is one of `roots`, or lies in one."""
    return any(f"{path}/".startswith(root.removesuffix("/") + "/") for root in roots)


def caches() -> dict[str, list[str]]:
    """Each cache of downloads, with the modules that fill it, unless it holds the working directory."""

    def folder(default: str, *variables: str) -> str:
        return os.path.expanduser(next(filter(None, map(os.environ.get, variables)), default))

    home = folder("~/.cache", "XDG_CACHE_HOME")
    hugging_face = folder(f"{home}/huggingface", "HF_HOME")
    found = [
        (folder(f"{hugging_face}/hub", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), ("huggingface_hub",)),
        # Not the results of `map`: in a fit or a check, a model gives other values than in training.
        (
            folder(f"{hugging_face}/datasets", "HF_DATASETS_CACHE"),
            ("datasets.builder", "datasets.download", "datasets.load"),
        ),
        (folder(f"{home}/torch", "TORCH_HOME") + "/hub", ("torch.hub",)),
    ]
    writers: dict[str, list[str]] = {}
    for path, modules in ((os.path.realpath(path), modules) for path, modules in found):
        package = modules[0].partition(".")[0]
        is_installed = package in sys.modules or importlib.util.find_spec(package)
        if is_installed and not is_under(os.getcwd(), [path]):
            writers.setdefault(path, []).extend(modules)
    return writers


@dataclass
class Permits:
    """The places where changes are real. All paths are absolute, and free of links.

    Attributes:
        scratch: The command's temporary folder.
        folders: Those that `--write` names.
        urls: The URLs that it names.
        caches: See `caches`. People keep checkpoints there too, so only those modules reach one.
    """

    scratch: str
    folders: list[str] = field(default_factory=list)
    urls: list[str] = field(default_factory=list)
    caches: dict[str, list[str]] = field(default_factory=dict)

    def allows(self, path: str) -> bool:
        """Whether the code that runs now may change `path`."""
        if is_under(path, [self.scratch, *self.folders]):
            return True
        if is_under(path, ["/dev", "/proc", "/sys"]):
            return not is_under(path, ["/dev/shm"])
        return any(path.startswith(f"{root}/") and _is_calling(by) for root, by in self.caches.items())

    def names(self, service: str) -> bool:
        """Whether `--write` has a URL such as `wandb://`."""
        return any(url.startswith(f"{service}://") for url in self.urls)

    def withdraw(self) -> None:
        """From now on, this process changes nothing that `--write` names."""
        self.folders, self.urls = [], []


def _is_calling(modules: list[str]) -> bool:
    names = (str(frame.f_globals.get("__name__")) for frame in callsite.frames())
    return any(name.startswith(tuple(modules)) for name in names)
