"""Frozen."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from support import assert_close, drawn, normal, total

import jaxrnn
from jaxrnn import Frozen

CELL, XS = drawn(jaxrnn.Elman.init, 3, 5), normal(2, 4, 3)


class Sparse(jaxrnn.Cell):
    weight: jax.Array
    connections: Frozen

    def initial_state(self):
        return jnp.zeros(len(self.weight))

    def __call__(self, h, x):
        h = jnp.tanh(x + h @ jnp.where(self.connections.value, self.weight, 0))
        return h, h


@pytest.mark.standard_promotion
def test_weight_decay_changes_everything_but_what_is_frozen():
    model = jaxrnn.Stack((Sparse(normal(3, 3), Frozen(np.eye(3, dtype=bool))), Frozen(CELL)))
    optimiser = optax.adamw(0.1, weight_decay=0.5)

    @jax.jit
    def update(model):
        gradient = jax.grad(lambda model: total(jaxrnn.scan(model, XS)))(model)
        return optax.apply_updates(model, optimiser.update(gradient, optimiser.init(model), model)[0]), gradient

    trained, gradient = update(model)
    assert_close(trained.layers[1].value, CELL, tolerance=0)
    assert (trained.layers[0].connections.value == np.eye(3, dtype=bool)).all()
    assert (trained.layers[0].weight != model.layers[0].weight).all()
    assert ((gradient.layers[0].weight != 0) == np.eye(3, dtype=bool)).all()


@pytest.mark.parametrize("field", ["input_weight", "state_weight", "bias"])
def test_an_array_stands_for_a_built_in_cells_weight(field):
    cell = CELL.replace(**{field: Frozen(getattr(CELL, field))})
    assert len(jax.tree.leaves(cell)) == 2
    assert_close(jaxrnn.scan(cell, XS), oracles.scan(CELL, XS))


def test_an_array_stands_for_an_embeddings_table():
    table = normal(7, 3)
    assert_close(jaxrnn.scan(jaxrnn.Embedding(Frozen(table)), np.array([6, 0]))[1], table[[6, 0]])


def test_a_bidirectional_model_can_be_frozen():
    model = jaxrnn.Stack((jaxrnn.Bidirectional(CELL, CELL),))
    assert_close(jaxrnn.scan(Frozen(model), XS), oracles.scan(model, XS))
    assert_close(jaxrnn.encode(Frozen(model), XS), jaxrnn.encode(model, XS))


def test_a_frozen_embedding_still_checks_its_ids():
    with pytest.raises(ValueError, match="Embedding ids"):
        jaxrnn.scan(Frozen(jaxrnn.Embedding(normal(7, 3))), np.array([7]))


def test_equal_values_share_a_compilation_and_others_do_not():
    traces = []
    read = jax.jit(lambda frozen: traces.append(1) or frozen.value)
    values = np.ones(2, np.float32), jnp.ones(2), np.zeros(2, np.float32), np.zeros(2, np.int32)
    assert [read(Frozen(value)).tolist() for value in values] == [[1, 1], [1, 1], [0, 0], [0, 0]]
    assert len(traces) == 3


def test_it_keeps_its_own_copy():
    array = np.ones(2, np.float32)
    frozen = Frozen(array)
    array[:] = 5
    frozen.value.delete()
    assert frozen.value.tolist() == [1, 1]


def test_it_can_be_pickled_and_replaced():
    assert pickle.loads(pickle.dumps(Frozen(jaxrnn.Linear(XS[0])))) == Frozen(jaxrnn.Linear(XS[0]))
    assert Frozen(np.ones(2)).replace(value=np.zeros(2)) == Frozen(np.zeros(2))


def test_mistakes():
    with pytest.raises(TypeError, match="Make it outside jit"):
        jax.jit(Frozen)(XS)
    with pytest.raises(TypeError, match="was given 'text'"):
        Frozen("text")
    with pytest.raises(TypeError, match="not a layer"):
        jaxrnn.scan(Frozen(XS), XS)
