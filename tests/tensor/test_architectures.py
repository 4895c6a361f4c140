"""Unchanged Hugging Face models, with padding, dropout and balancing losses, are exact on three ranks."""

import functools

import architectures
import pytest
from ranks import distance

outcomes = functools.cache(lambda n: architectures.outcomes(n, list(architectures.KINDS)))


@pytest.mark.parametrize("name", architectures.KINDS)
def test_three_ranks_match_one(name):
    found, expected = outcomes(3)[name], outcomes(1)[name]
    assert found.said == []
    # Many take their norms, their softmax or their loss in float32.
    assert distance(found.weights, expected.weights) < 1e-6
