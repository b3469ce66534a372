import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn


@pytest.mark.parametrize("size", [1, 2, 7])
def test_output_joins_the_latest_inputs(size):
    xs = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
    padded = np.pad(xs, [(0, 0), (size - 1, 0), (0, 0)])
    expected = np.stack([padded[:, t : t + size].reshape(2, -1) for t in range(5)], axis=1)
    np.testing.assert_array_equal(jaxrnn.scan(jaxrnn.Window(size, 3), xs)[1], expected)


def test_an_output_depends_on_its_window_and_never_reaches_past_a_reset():
    def reach(**options):
        gradient = jax.grad(lambda xs: jaxrnn.scan(jaxrnn.Window(3, 1), xs, **options)[1][3].sum())(jnp.ones((5, 1)))
        return gradient.ravel().tolist()

    assert reach() == [0, 1, 1, 1, 0]
    assert reach(resets=np.arange(5) == 2) == [0, 0, 1, 1, 0]


def test_half_precision_stays_half():
    assert jaxrnn.scan(jaxrnn.Window(2, 1), jnp.ones((3, 1), jnp.bfloat16))[1].dtype == jnp.bfloat16


def test_bad_sizes_are_named():
    with pytest.raises(ValueError, match="size must be at least 1"):
        jaxrnn.Window(0, 3)
    with pytest.raises(ValueError, match=r"built for inputs of shape \(3,\)"):
        jaxrnn.scan(jaxrnn.Window(2, 3), jnp.ones((5, 4)))
