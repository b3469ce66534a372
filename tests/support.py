"""Small tools for all tests. They use NumPy where they can, since every new JAX operation costs a compile."""

import jax
import numpy as np

BACKENDS = ("reference", "scan", "kernel")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def random_like(tree, rng, scale=1.0):
    """Normal values in place of each inexact leaf, and zeros in place of the others."""

    def one(leaf):
        if not is_inexact(leaf):
            return np.zeros(leaf.shape, leaf.dtype)
        real, imaginary = scale * rng.standard_normal((2, *leaf.shape))
        return np.asarray(real + 1j * imaginary if leaf.dtype.kind == "c" else real).astype(leaf.dtype)

    return jax.tree.map(one, tree)


def drawn(init, *args, seed=0, **options):
    """The layer `init(key, *args, **options)` with every weight random: zero biases would hide mistakes."""
    shapes = jax.eval_shape(lambda: init(jax.random.key(0), *args, **options))
    return random_like(shapes, np.random.default_rng(seed), scale=0.5)


def is_inexact(leaf):
    return jax.dtypes.issubdtype(leaf.dtype, np.inexact)


def total(tree):
    """A scalar that depends on every value in `tree`, and not linearly."""
    return sum(jax.numpy.sin(leaf).sum() for leaf in jax.tree.leaves(tree))


def assert_close(actual, expected, tolerance=2e-5):
    """Equal structures and shapes, no NaN, and values equal to rounding. A list is an array of numbers."""
    expected = jax.tree.map(np.asarray, expected, is_leaf=lambda node: isinstance(node, list))
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), wanted in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        place = jax.tree_util.keystr(path)
        assert np.shape(got) == wanted.shape, place
        got, wanted = widened((got, wanted))
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=False, err_msg=place)


def widened(tree):
    """NumPy arrays, with 64 bits for each real number."""

    def one(leaf):
        leaf = np.asarray(leaf)
        return leaf.astype(np.complex128 if leaf.dtype.kind == "c" else np.float64) if is_inexact(leaf) else leaf

    return jax.tree.map(one, tree)
