"""Imports from Flax Linen and NNX, judged by Flax itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from support import assert_close, normal, random_like

import jaxrnn
from jaxrnn import interop

CELLS = [("SimpleCell", {}), ("SimpleCell", {"residual": True, "activation_fn": jax.nn.relu})]
CELLS += [("GRUCell", {}), ("LSTMCell", {}), ("OptimizedLSTMCell", {})]
XS = normal(2, 4, 3)


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def randomised(tree):
    return random_like(tree, np.random.default_rng(0), 0.5)


def linen_variables(module, *inputs):
    return randomised(jax.eval_shape(module.init, jax.random.key(0), *inputs))


def nnx_module(nnx, make):
    graph, state = nnx.split(nnx.eval_shape(make))
    return nnx.merge(graph, randomised(state))


def carry_for(name):
    return (normal(2, 5), normal(2, 5, seed=1)) if "LSTM" in name else normal(2, 5)


def check_step(layer, carry, expected):
    state, y = jaxrnn.step(layer, XS[:, 0], state=interop.state_from_flax(layer, carry))
    assert_close((interop.state_to_flax(layer, state), y), expected, 1e-5)


@pytest.mark.parametrize(("name", "options"), CELLS)
def test_a_linen_cell_matches(name, options):
    cell, carry = getattr(linen, name)(5, **options), carry_for(name)
    variables = linen_variables(cell, carry, XS[:, 0])
    layer = jaxrnn.from_flax(cell, variables)
    check_step(layer, carry, cell.apply(variables, carry, XS[:, 0]))
    assert_close(jaxrnn.from_flax(cell, variables["params"]), layer, 0)
    assert_close(jaxrnn.from_flax(cell.bind(variables)), layer, 0)


@pytest.mark.parametrize(("name", "options"), CELLS)
def test_an_nnx_cell_matches(nnx, name, options):
    cell, carry = nnx_module(nnx, lambda: getattr(nnx, name)(3, 5, rngs=nnx.Rngs(0), **options)), carry_for(name)
    check_step(jaxrnn.from_flax(cell), carry, cell(carry, XS[:, 0]))


def test_an_nnx_gru_gets_a_candidate_bias_of_zero(nnx):
    cell = nnx_module(nnx, lambda: nnx.GRUCell(3, 5, rngs=nnx.Rngs(0)))
    assert jaxrnn.from_flax(cell).candidate_bias.tolist() == [0] * 5


@pytest.mark.parametrize(
    "module",
    [
        linen.RNN(linen.GRUCell(5), reverse=True, keep_order=True, return_carry=True),
        linen.Bidirectional(linen.RNN(linen.LSTMCell(5)), linen.RNN(linen.GRUCell(2)), return_carry=True),
        linen.Bidirectional(linen.RNN(linen.SimpleCell(5)), linen.RNN(linen.SimpleCell(5)), jnp.add, return_carry=True),
    ],
    ids=["backwards", "both-ways", "summed"],
)
def test_a_linen_rnn_matches(module):
    variables = linen_variables(module, XS)
    layer = jaxrnn.from_flax(module, variables)
    state, ys = jaxrnn.scan(layer, XS)
    carry, expected = jax.jit(module.apply)(variables, XS)
    assert_close((interop.state_to_flax(layer, state), ys), (carry, expected), 1e-5)
    assert_close(interop.state_from_flax(layer, carry), state, 1e-5)


def test_an_nnx_bidirectional_matches(nnx):
    rnns = [
        nnx.RNN(nnx_module(nnx, lambda kind=kind: kind(3, 5, rngs=nnx.Rngs(0))))
        for kind in (nnx.GRUCell, nnx.SimpleCell)
    ]
    module = nnx.Bidirectional(*rnns)
    assert_close(jaxrnn.scan(jaxrnn.from_flax(module), XS)[1], module(XS), 1e-5)


def test_partitioned_parameters_are_unboxed():
    cell = linen.SimpleCell(5, kernel_init=linen.with_partitioning(linen.initializers.normal(), (None, "model")))
    variables = linen_variables(cell, normal(5), normal(3))
    assert_close(jaxrnn.from_flax(cell, variables).input_weight, variables["params"]["i"]["kernel"].value, 0)


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (linen.GRUCell(5, gate_fn=jax.nn.hard_sigmoid), "gate_fn=hard_sigmoid"),
        (linen.LSTMCell(5, activation_fn=jax.nn.relu), "activation_fn=relu"),
        (linen.GRUCell(5, carry_init=linen.initializers.ones), "carry_init=ones"),
        (linen.MGUCell(5), "MGUCell"),
        (linen.RNN(linen.GRUCell(5), reverse=True), "reverse=True"),
        (
            linen.Bidirectional(linen.RNN(linen.GRUCell(5)), linen.RNN(linen.GRUCell(5)), jnp.maximum),
            "merge_fn=maximum",
        ),
        (linen.GRUCell(5), "'ir/kernel' is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_represented_is_refused_by_name(module, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxrnn.from_flax(module, {"params": {}})


def test_missing_and_leftover_variables_are_refused():
    module = linen.RNN(linen.SimpleCell(5))
    params = linen_variables(module, XS)["params"]
    with pytest.raises(TypeError, match=r"from_flax\(module, variables\)"):
        jaxrnn.from_flax(module)
    with pytest.raises(ValueError, match="no place for 'other/h/kernel'"):
        jaxrnn.from_flax(module, params | {"other": params["cell"]})
    with pytest.raises(ValueError, match="no place for 'norm/scale'"):
        jaxrnn.from_flax(module.cell, params["cell"] | {"norm": {"scale": normal(5)}})
