"""The `virtual_gpus` fixture. pytest loads this file in every session, so it imports no torch."""

import contextlib
from collections.abc import Callable, Iterator

import pytest

from onemesh import testing


@pytest.fixture
def virtual_gpus(request: pytest.FixtureRequest) -> Iterator[Callable[[int], testing.VirtualGpus]]:
    """Two virtual GPUs for the test. `virtual_gpus(4)`, or an indirect parameter, gives another number."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(testing.virtual_gpus(getattr(request, "param", 2)))

        def switch(n: int) -> testing.VirtualGpus:
            stack.close()
            return stack.enter_context(testing.virtual_gpus(n))

        yield switch
