"""LayerNorm."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal

import jaxrnn


def test_a_hand_worked_step():
    layer = jaxrnn.LayerNorm(np.float32([1, 2]), np.float32([0, 10]), epsilon=9.0)
    assert_close(jaxrnn.step(layer, np.float32([1, 9]))[1], [-0.8, 11.6])


def test_a_large_mean_costs_no_accuracy():
    layer = jaxrnn.LayerNorm.init(jax.random.key(0), 2)
    assert_close(jaxrnn.step(layer, np.float32([1e6, 1e6 + 2]))[1], [-1, 1])


def test_half_precision_does_not_overflow():
    y = jaxrnn.step(jaxrnn.LayerNorm(np.ones(2, np.float16)), np.float16([-1000, 1000]))[1]
    assert y.dtype == jnp.float16
    assert y.tolist() == [-1, 1]


def test_mistakes():
    with pytest.raises(ValueError, match=r"LayerNorm was built for inputs of shape \(2,\)"):
        jaxrnn.scan(jaxrnn.LayerNorm(np.ones(2, np.float32)), normal(4, 3))
    with pytest.raises(ValueError, match="epsilon must be positive"):
        jaxrnn.LayerNorm.init(jax.random.key(0), 2, epsilon=-1e-5)
