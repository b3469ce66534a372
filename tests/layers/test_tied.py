import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn

IDS = np.array([[3, 1, 4], [0, 2, 2]], np.int32)


def tied(hidden_size=4):
    model = jaxrnn.Tied.init(jax.random.key(0), 5, 4, jaxrnn.GRU.init(jax.random.key(1), 4, hidden_size))
    return model.replace(bias=jnp.arange(5.0))


def test_the_table_gets_the_gradients_of_both_its_uses():
    model = tied()
    untied = jaxrnn.Stack((model.embedding, model.body, jaxrnn.Linear(model.embedding.table.T, model.bias)))
    measure = jax.jit(jax.value_and_grad(lambda model: jaxrnn.cross_entropy(jaxrnn.scan(model, IDS)[1], IDS)))
    (value, shared), (expected, apart) = measure(model), measure(untied)
    np.testing.assert_allclose(value, expected, rtol=1e-6)
    np.testing.assert_allclose(shared.embedding.table, apart.layers[0].table + apart.layers[2].weight.T, atol=1e-6)
    assert sum(leaf.shape == (5, 4) for leaf in jax.tree.leaves(model)) == 1


def test_a_step_equals_the_first_of_a_scan():
    np.testing.assert_allclose(jaxrnn.step(tied(), IDS[:, 0])[1], jaxrnn.scan(tied(), IDS)[1][:, 0], atol=1e-6)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="End the body with a Linear"):
        jaxrnn.scan(tied(hidden_size=6), IDS)
    with pytest.raises(ValueError, match=r"ids must be in 0\.\.4"):
        jaxrnn.scan(tied(), IDS + 1)
