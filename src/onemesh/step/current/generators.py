"""Seed, save and restore the default generators of torch, NumPy and Python, and a script's own."""

import contextlib
import functools
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from onemesh.job.devices import Device


def seed_host(seed: int) -> None:
    """Seed the generators that run on the CPU."""
    torch.default_generator.manual_seed(seed)
    # Without the third word, NumPy and `random` would make one stream from a long seed.
    np.random.seed(seed if seed < 2**32 else [seed % 2**32, seed >> 32, 1])
    random.seed(seed)


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """`torch.random.fork_rng` for all three generators of the CPU: their states are put back at the end."""
    states = torch.default_generator.get_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.default_generator.set_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


def fingerprint() -> object:
    """A value that changes when one of the CPU's generators draws."""
    _, words, *rest = np.random.get_state(legacy=True)
    torch_words = torch.default_generator.get_state().numpy()
    return torch_words.tobytes(), np.asarray(words).tobytes(), rest, random.getstate()


def state_dict(device: Device) -> dict[str, Any]:
    """The state of all generators, as tensors and plain values."""
    _, words, *numpy_rest = np.random.get_state(legacy=True)
    version, python_words, gauss = random.getstate()
    return {
        "torch": torch.default_generator.get_state(),
        "numpy": [torch.from_numpy(np.asarray(words, dtype=np.int64)), *numpy_rest],
        "python": [version, torch.tensor(python_words), gauss],
        "device": {device.device.type: device.state_dict()},
    }


def load_state_dict(device: Device, state: dict[str, Any]) -> None:
    """Restore what `state_dict` gave. The state of another kind of device is left out."""
    torch.default_generator.set_state(state["torch"])
    words, position, has_gauss, gauss = state["numpy"]
    np.random.set_state(("MT19937", words.numpy().astype(np.uint32), position, has_gauss, gauss))
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    if device.device.type in state["device"]:
        device.load_state_dict(state["device"][device.device.type])


# Generators that a script makes for itself.
OWN = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_DEFAULTS = torch.default_generator, random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]


@functools.lru_cache(1024)
def _has_state(kind: type) -> bool:
    return issubclass(kind, OWN) and not issubclass(kind, random.SystemRandom)


def is_own(thing: Any) -> bool:
    """Whether `thing` is a generator with a state, and none of the three default ones."""
    kind: type = type(thing)
    return _has_state(kind) and not any(thing is default for default in _DEFAULTS)


def own_state(generator: Any) -> Any:
    """The state of one of `OWN`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_own_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seed_own(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        if (kind := own_state(generator)["bit_generator"]) == "MT19937":
            generator.seed([seed % 2**32, seed >> 32, 1])  # ten times as fast
        else:
            generator.set_state(getattr(np.random, kind)(seed).state)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


def own_fingerprint(generator: Any) -> int:
    """A number that changes when one of `OWN` draws."""
    state = own_state(generator)
    return xxhash.xxh3_64_intdigest(pickle.dumps(state.numpy() if isinstance(state, torch.Tensor) else state))
