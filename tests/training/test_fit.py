import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrnn
from jaxrnn import training
from jaxrnn.training import Loss

SGD = optax.sgd(0.25)  # takes w halfway to the batch's mean


def batches_of(*values):
    return [np.array([value], np.float32) for value in values]


def distance(w, batch, key):
    return jnp.square(w - batch).mean()


def noisy_sum(w, batch, key, state):
    """Depends on the weights, the batch, the key and all earlier batches of the pass."""
    state = batch.mean() + (0 if state is None else state / 2)
    noise = 0 if key is None else jax.random.normal(key)
    return Loss(jnp.square(w - state - noise), state=state)


@pytest.mark.standard_promotion  # for Adam
def test_fit_equals_a_hand_written_loop_and_leaves_the_model_usable():
    model, optimizer = jaxrnn.GRU.init(jax.random.key(0), 1, 3), optax.adam(0.1)
    windows = training.stream_windows(np.sin(np.arange(20, dtype=np.float32))[:, None], 2, 4)

    def loss(model, batch, key, state):
        state, ys = jaxrnn.scan(model, batch[0], lengths=batch[2], state=state)
        return Loss(jaxrnn.l2_loss(ys[..., :1], batch[1], mask=jaxrnn.length_mask(batch[2], 4)), state=state)

    @jax.jit
    def step(model, moments, batch, state):
        gradients, state = jax.grad(lambda model: loss(model, batch, None, state)[::2], has_aux=True)(model)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(model, updates), moments, state

    fitted = jaxrnn.fit(model, loss, optimizer, windows, epochs=2)
    moments = optimizer.init(model)
    for _ in range(2):
        state = jaxrnn.initial_state(model, 2)
        for batch in windows:
            model, moments, state = step(model, moments, batch, state)
    np.testing.assert_allclose(fitted.model.state_weight, model.state_weight, atol=1e-5)
    assert (fitted.stopped, fitted.step) == ("finished", 6)


def test_only_floating_point_arrays_are_trained():
    model = {"w": np.zeros((), np.float32), "index": jnp.array(1), "f": jnp.square, "rate": 0.5, "none": None}
    fitted = jaxrnn.fit(model, lambda m, batch, key: m["f"](m["w"] - batch[m["index"]]), SGD, [np.float32([0, 4])])
    assert fitted.model == model | {"w": 2}


def test_keys_differ_by_step_and_validation_has_none():
    def loss(w, batch, key):
        return Loss(w * 0, metrics={"draw": -1 if key is None else jax.random.uniform(key)})

    history = jaxrnn.fit(jnp.zeros(()), loss, SGD, batches_of(0), epochs=3, validation=batches_of(0)).history
    assert len({record["draw"] for record in history}) == 3
    assert {record["validation_draw"] for record in history} == {-1}


def test_validation_is_weighted_by_real_steps():
    batches = [(2.0, 1), (np.nan, 0), (6.0, 3)]
    assert training.evaluate(jnp.zeros(()), lambda w, batch, key: Loss(*batch), batches) == {"loss": 5}


def test_reports_come_at_intervals_and_at_the_end():
    history = jaxrnn.fit(jnp.zeros(()), distance, SGD, batches_of(1, 1, 1), steps=5, every=2).history
    assert [(record["step"], record["epoch"]) for record in history] == [(2, 1), (4, 2), (5, 2)]
    assert history[0]["loss"] == (1 + 0.25) / 2
    assert jaxrnn.fit(jnp.zeros(()), distance, SGD, itertools.cycle(batches_of(1)), steps=3).step == 3


def test_early_stopping_returns_the_best_model(tmp_path):
    options = {"epochs": 9, "validation": batches_of(6), "patience": 2, "checkpoints": tmp_path}
    for _ in range(2):  # the second run finds that the first has ended
        fitted = jaxrnn.fit(jnp.zeros(()), distance, SGD, batches_of(8), **options)
        assert (fitted.model, fitted.step, fitted.stopped, len(fitted.history)) == (6, 2, "patience", 4)


def test_a_callback_may_keep_models_and_stop_the_run(capsys):
    models = []

    def callback(record, model):
        models.append(model)
        return record["epoch"] == 3

    fitted = jaxrnn.fit(jnp.zeros(()), distance, SGD, batches_of(8), epochs=9, callback=callback, progress=True)
    assert (models, fitted.model, fitted.stopped) == ([4, 6, 7], 7, "callback")
    assert "3/9" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("loss", "values", "message"),
    [
        (distance, (8, np.nan, 8), r"loss is nan at step 2 \(batch 2 of epoch 1\)"),
        (lambda w, batch, key: distance(w, batch, key) + 0 * jnp.sqrt(abs(w - 4)), (8, 8), "gradient.* at step 2"),
    ],
)
def test_a_non_finite_step_is_named_and_the_last_good_model_kept(loss, values, message):
    with pytest.warns(RuntimeWarning, match=message):
        fitted = jaxrnn.fit(jnp.zeros(()), loss, SGD, batches_of(*values))
    assert (fitted.model, fitted.step, fitted.stopped) == (4, 1, "non-finite")


@pytest.mark.parametrize("steps", [2, 3])
def test_an_update_that_overflows_is_not_kept(steps):
    optimizer = optax.sgd(lambda step: jnp.where(step == 0, 0.25, 1e38))
    with pytest.warns(RuntimeWarning, match="after 1 updates"):
        assert jaxrnn.fit(jnp.zeros(()), distance, optimizer, batches_of(8) * steps).model == 4


def test_ctrl_c_keeps_the_model():
    def batches():
        yield from batches_of(8, 8, 8)
        raise KeyboardInterrupt

    with pytest.warns(RuntimeWarning, match="interrupted after step 2"):
        fitted = jaxrnn.fit(jnp.zeros(()), distance, SGD, batches())
    assert (fitted.model, fitted.stopped) == (6, "interrupted")


@pytest.mark.standard_promotion  # for Adam
@pytest.mark.parametrize("by_epoch", [True, False])
def test_a_broken_run_resumes_to_the_same_result(by_epoch, tmp_path):
    def run(**options):
        shuffled = training.bucketed_batches([[float(n)] for n in range(5)], 1)

        class Loader:  # shuffles by a state of its own
            def __iter__(self):
                return (xs for xs, _ in shuffled)

        batches = (lambda epoch: (xs for xs, _ in shuffled(epoch))) if by_epoch else Loader()
        options |= {"epochs": 3, "every": 4, "validation": batches_of(2), "patience": 9}
        return jaxrnn.fit(jnp.zeros(()), noisy_sum, optax.adam(0.5), batches, **options)

    def crash(record, model):
        if record["step"] == 8:
            raise MemoryError

    with pytest.raises(MemoryError):
        run(checkpoints=tmp_path, callback=crash)
    assert run(checkpoints=tmp_path, callback=crash) == run()


def test_checkpoints_keep_every_type_and_refuse_another_model(tmp_path):
    def loss(model, batch, key):
        return model["w"].sum()

    model = {"w": jnp.ones(2, jnp.bfloat16), "empty": jnp.ones(0), "key": jax.random.key(3)}
    jaxrnn.fit(model, loss, SGD, batches_of(0), checkpoints=tmp_path)
    resumed = jaxrnn.fit(model, loss, SGD, batches_of(0), epochs=2, checkpoints=tmp_path).model
    assert (resumed["w"].tolist(), resumed["w"].dtype, resumed["key"]) == ([0.5, 0.5], jnp.bfloat16, model["key"])
    with pytest.raises(ValueError, match=r"holds another run.*bfloat16\[2\].*float32\[3\]"):
        jaxrnn.fit(model | {"w": jnp.ones(3)}, loss, SGD, batches_of(0), checkpoints=tmp_path)


def test_a_torch_loader_is_a_source_of_batches():
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(torch.full((4,), 8.0), batch_size=2)
    assert jaxrnn.fit(jnp.zeros(()), distance, SGD, loader).model == 6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batches": []}, "empty"),
        ({"batches": np.ones((4, 2))}, r"use \[batch\]"),
        ({"batches": iter(batches_of(1)), "epochs": 2}, "only once"),
        ({"epochs": 0}, "epochs must be"),
        ({"patience": 1}, "needs validation"),
        ({"model": 1.0}, "no floating-point array"),
        ({"optimizer": optax.adam}, "Optax optimiser"),
        ({"loss": lambda w, batch, key: (w, 1)}, "training.Loss"),
        ({"loss": lambda w, batch, key: w - batch}, "must return a scalar"),
        ({"loss": lambda w, batch, key: Loss(w, state=w)}, "Declare loss"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxrnn.fit(**{"model": jnp.zeros(()), "loss": distance, "optimizer": SGD, "batches": batches_of(1)} | changes)
