"""jaxrnn layers inside Flax and Equinox models, their cells under `scan`, and their ways of saving."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, serialization
from flax.training.train_state import TrainState
from support import assert_close, drawn, normal, random_like

import jaxrnn

pytestmark = pytest.mark.standard_promotion

XS, TARGETS, LENGTHS = normal(2, 4, 3), normal(2, 5), np.array([4, 2], np.int32)
LAYER = jax.tree.map(jnp.asarray, drawn(jaxrnn.Stack.init, jaxrnn.GRU, 3, (5,)))


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture
def eqx():
    return pytest.importorskip("equinox")


def loss_of(layer):
    return jaxrnn.l2_loss(jaxrnn.encode(layer, XS, lengths=LENGTHS), TARGETS)


@pytest.fixture(scope="module")
def after_one_update():
    """One step of gradient descent at rate 0.5, with no framework."""
    return jax.tree.map(lambda weight, slope: weight - 0.5 * slope, LAYER, jax.jit(jax.grad(loss_of))(LAYER))


def test_nnx_trains_a_layer(nnx, after_one_update):
    class Model(nnx.Module):
        def __init__(self):
            self.rnn = nnx.data(jax.tree.map(nnx.Param, LAYER))

        def layer(self):
            return nnx.as_pure(self.rnn)

    @nnx.jit
    def update(model, optimiser):
        optimiser.update(model, nnx.grad(lambda model: loss_of(model.layer()))(model))

    model = Model()
    update(model, nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param))
    assert_close(model.layer(), after_one_update)


def test_linen_trains_a_layer(after_one_update):
    class Model(linen.Module):
        @linen.compact
        def __call__(self):
            return loss_of(self.param("rnn", lambda key: LAYER))

    model = Model()
    params = jax.jit(model.init)(jax.random.key(0))["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.5))
    gradients = jax.jit(jax.grad(lambda params: state.apply_fn({"params": params})))(state.params)
    assert_close(state.apply_gradients(grads=gradients).params["rnn"], after_one_update)


def test_equinox_trains_and_serialises_a_layer(eqx, after_one_update, tmp_path):
    class Model(eqx.Module):
        rnn: jaxrnn.Stack
        finish: object

    model, optimiser = Model(LAYER, jnp.sum), optax.sgd(0.5)
    gradients = eqx.filter_jit(eqx.filter_grad(lambda model: model.finish(loss_of(model.rnn))))(model)
    trained = eqx.apply_updates(model, optimiser.update(gradients, optimiser.init(eqx.filter(model, eqx.is_array)))[0])
    assert_close(trained.rnn, after_one_update)

    eqx.tree_serialise_leaves(tmp_path / "model.eqx", trained)
    assert_close(eqx.tree_deserialise_leaves(tmp_path / "model.eqx", model).rnn, trained.rnn, 0)
    jaxrnn.save(tmp_path / "model", trained)
    assert_close(jaxrnn.load(tmp_path / "model", like=model).rnn, trained.rnn, 0)


def check_against_a_plain_loop(step, params, start, tmp_path):
    """Values and gradients under `scan` with lengths equal those of each row's own loop, and the cell saves."""

    def under_scan(cell):
        return jnp.sin(jaxrnn.scan(cell, XS, lengths=LENGTHS)[1]).sum()

    def by_rows(params):
        rows = [XS[row, :length] for row, length in enumerate(LENGTHS)]
        return sum(jnp.sin(jax.lax.scan(lambda s, x: step(params, s, x), start(params), xs)[1]).sum() for xs in rows)

    cell = jaxrnn.as_cell(step, params, start)
    got, wanted = jax.jit(jax.value_and_grad(under_scan))(cell), jax.jit(jax.value_and_grad(by_rows))(params)
    assert_close(tuple(jax.tree.leaves(got)), tuple(jax.tree.leaves(wanted)))
    jaxrnn.save(tmp_path / "cell", cell)
    assert_close(jaxrnn.load(tmp_path / "cell", like=jax.tree.map(jnp.zeros_like, cell)), cell, 0)


def test_a_linen_cell_runs_under_scan(tmp_path):
    cell = linen.MGUCell(5)
    shapes = jax.eval_shape(cell.init, jax.random.key(0), normal(5), normal(3))
    check_against_a_plain_loop(
        lambda variables, h, x: cell.apply(variables, h, x),
        random_like(shapes, np.random.default_rng(0)),
        lambda _: jnp.zeros(5),
        tmp_path,
    )


def test_an_nnx_cell_runs_under_scan(nnx, tmp_path):
    cell = nnx.GRUCell(3, 5, rngs=nnx.Rngs(0))
    check_against_a_plain_loop(lambda cell, h, x: cell(h, x), cell, lambda _: jnp.zeros(5), tmp_path)


def test_an_nnx_module_that_updates_itself_is_refused(nnx):
    for module in nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.BatchNorm(3, rngs=nnx.Rngs(0)):
        with pytest.raises(TypeError, match=f"{type(module).__name__} updates its own variables"):
            jax.eval_shape(jaxrnn.scan, jaxrnn.Stack((module,), input_rank=1), XS)


def test_an_equinox_cell_runs_under_scan(eqx, tmp_path):
    cell = eqx.nn.GRUCell(3, 5, key=jax.random.key(0))
    check_against_a_plain_loop(lambda cell, h, x: (cell(x, h),) * 2, cell, lambda _: jnp.zeros(5), tmp_path)


@pytest.fixture(scope="module")
def checkpoint():
    both = jaxrnn.Bidirectional(drawn(jaxrnn.LSTM.init, 3, 5), drawn(jaxrnn.GRU.init, 3, 5, use_bias=False))
    head = jaxrnn.Residual(drawn(jaxrnn.Linear.init, 10, 10))
    model = jaxrnn.Stack((both, jaxrnn.Dropout(0.5), jax.nn.relu, jaxrnn.Frozen(head), head))
    state = random_like(jax.eval_shape(lambda: jaxrnn.initial_state(model, 2)), np.random.default_rng(0))
    return jax.tree.map(jnp.asarray, {"model": model, "state": state})


def test_flax_serialization_round_trip(checkpoint):
    template = jax.tree.map(np.zeros_like, checkpoint)
    assert_close(serialization.from_bytes(template, serialization.to_bytes(checkpoint)), checkpoint, 0)


def test_orbax_round_trip(checkpoint, tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "checkpoint", checkpoint)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "checkpoint", jax.tree.map(jnp.zeros_like, checkpoint))
    assert_close(restored, checkpoint, 0)
