"""A layer prints as a short tree of shapes and parameter counts."""

import catalog
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import drawn, normal

import jaxrnn
from jaxrnn import GRU, Bidirectional, Dropout, Elman, Embedding, Frozen, Linear, Residual, Stack


def test_a_model_is_a_tree_with_counts_and_the_settings_that_are_not_defaults():
    cells = drawn(Elman.init, 4, 2, activation=jax.nn.relu), drawn(GRU.init, 4, 2, reset_after=False, use_bias=False)
    block = Residual(Linear(normal(2, 2)))
    model = Stack((Embedding(normal(300, 4)), Bidirectional(*cells, "sum"), Dropout(0.5), jnp.tanh, *[block] * 3))
    assert repr(model).splitlines() == [
        "Stack: 1,262 parameters",
        "  [0] Embedding(table=f32[300,4]): 1,200 parameters",
        "  [1] Bidirectional(merge='sum'): 50 parameters",
        "    forward: Elman(input_weight=f32[4,2], state_weight=f32[2,2], bias=f32[2], activation=relu): 14 parameters",
        "    backward: GRU(input_weight=f32[4,6], state_weight=f32[2,6], reset_after=False): 36 parameters",
        "  [2] Dropout(rate=0.5)",
        "  [3] tanh",
        "  [4-6] each Residual: 4 parameters",
        "    layer: Linear(weight=f32[2,2]): 4 parameters",
    ]


def test_a_users_cell_prints_briefly_whatever_it_holds():
    class Mine(jaxrnn.Cell):
        gain: jax.Array
        many: dict
        table: np.ndarray = jaxrnn.static()
        words: tuple = jaxrnn.static()

    cell = Mine(
        np.ones((), jnp.bfloat16), dict.fromkeys("abcde", normal(2)), np.arange(9, dtype=np.int8), ("word",) * 99
    )
    words = "('word', 'word', 'word', 'word', 'wor..."
    assert repr(cell) == f"Mine(gain=bf16[], many=dict(5 arrays), table=i8[9], words={words}): 11 parameters"


def test_a_repr_of_ones_own_is_kept_and_inherited():
    class Named(jaxrnn.Cell):
        def __repr__(self):
            return "named"

    class Child(Named):
        weight: jax.Array

    assert repr(Child(normal(2))) == "named"


def test_frozen_arrays_are_shown_and_not_counted():
    assert repr(Stack((Frozen(Linear(normal(3, 2))), Linear(Frozen(normal(2, 1)), normal(1))))).splitlines() == [
        "Stack: 1 parameter",
        "  [0] Frozen Linear(weight=f32[3,2]): 6 frozen values",
        "  [1] Linear(weight=Frozen(f32[2,1]), bias=f32[1]): 1 parameter",
    ]
    assert repr(Frozen(normal(30, 20))) == "Frozen(f32[30,20])"


def test_leaves_may_be_tracers_shapes_or_labels():
    layer, seen = Linear(normal(3, 2)), []
    shapes = jax.eval_shape(lambda traced: seen.append(repr(traced)) or traced, layer)
    assert seen == [repr(shapes)] == [repr(layer)]
    assert repr(jax.tree.map(lambda _: "decay", layer)) == "Linear(weight='decay')"


@pytest.mark.parametrize("entry", catalog.ENTRIES, ids=catalog.name_of)
def test_no_layer_prints_its_values(entry):
    assert repr(entry.layer) == repr(jax.tree.map(np.zeros_like, entry.layer))
