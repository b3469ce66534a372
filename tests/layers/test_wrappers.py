"""`Residual` and `WithState`."""

import numpy as np
import pytest
from support import assert_close, drawn, normal
from user_cells import Sum

import jaxrnn


def test_residual_never_broadcasts():
    with pytest.raises(ValueError, match=r"Residual.*\(3,\) and \(1,\)"):
        jaxrnn.scan(jaxrnn.Residual(drawn(jaxrnn.GRU.init, 3, 1)), normal(2, 3))


def test_with_state_outputs_zeros_at_masked_steps_though_the_state_is_held():
    results = jaxrnn.scan(jaxrnn.WithState(Sum()), np.float32([1, np.nan, 2]), mask=[1, 0, 1])
    assert_close(results, (3, ([1, 0, 3], [1, 0, 3])))


def test_with_state_around_both_directions_says_what_to_do():
    with pytest.raises(TypeError, match="wrap each direction"):
        jaxrnn.scan(jaxrnn.WithState(jaxrnn.Bidirectional(Sum(), Sum())), normal(3))


def test_with_state_inside_each_direction():
    both = jaxrnn.Bidirectional(jaxrnn.WithState(Sum()), jaxrnn.WithState(Sum()))
    assert_close(jaxrnn.scan(both, np.float32([1, 2]))[1], ([[1, 3], [3, 2]],) * 2)
