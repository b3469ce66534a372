"""`Dropout`."""

import jax
import numpy as np
import pytest
from support import assert_close

import jaxrnn

ONES = np.ones((8, 16, 64), np.float32)


def test_drops_its_share_scales_the_rest_and_passes_gradients_the_same_way():
    def run(xs):
        ys = jaxrnn.scan(jaxrnn.Dropout(0.2), xs, key=jax.random.key(0))[1]
        return ys.sum(), ys

    gradient, ys = jax.device_get(jax.jit(jax.grad(run, has_aux=True))(ONES))
    assert set(ys.ravel()) == {0, 1.25}
    assert (ys == 0).mean() == pytest.approx(0.2, abs=0.02)
    assert_close(gradient, ys)


def test_each_leaf_has_its_own_mask():
    first, second = jax.device_get(jaxrnn.scan(jaxrnn.Dropout(0.5), (ONES, ONES), key=jax.random.key(0))[1])
    assert (first == second).mean() == pytest.approx(0.5, abs=0.03)


def test_a_rate_of_zero_changes_nothing():
    assert_close(jaxrnn.scan(jaxrnn.Dropout(0), ONES, key=jax.random.key(0))[1], ONES)


@pytest.mark.parametrize(
    ("rate", "error"), [(1, ValueError), (-0.1, ValueError), (np.nan, ValueError), ("0", TypeError)]
)
def test_a_bad_rate(rate, error):
    with pytest.raises(error, match="rate"):
        jaxrnn.Dropout(rate)


def test_ids_cannot_be_dropped():
    with pytest.raises(TypeError, match="after the Embedding"):
        jaxrnn.scan(jaxrnn.Dropout(0.5), np.ones((2, 3), np.int32), key=jax.random.key(0))
