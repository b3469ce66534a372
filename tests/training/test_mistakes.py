"""What a new user gets wrong in `fit` is named before any training."""

import jax
import numpy as np
import optax
import pytest

import jaxrnn

WEIGHT, BATCH = np.ones(2, np.float32), np.zeros((3, 2), np.float32)


def loss(weight, batch, key):
    return (batch @ weight).sum()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        ({"loss": "mse"}, TypeError, r"loss must be a function of \(model, batch, key\)"),
        ({"loss": lambda model, batch: 0.0}, TypeError, r"but takes \(model, batch\)"),
        ({"loss": lambda _, batch, key: loss(WEIGHT, batch, key)}, ValueError, "does not depend on any weight"),
        (
            {"loss": jax.jit(lambda w, batch, key: (w @ w > 0).astype("float32"))},
            ValueError,
            "does not depend on any weight",
        ),
        ({"key": 0}, TypeError, "key must be one key"),
        ({"validation": 0.2}, TypeError, "validation must be a list"),
        ({"callback": [print]}, TypeError, "callback must be a function"),
        ({"mesh": jax.devices()}, TypeError, "jax.make_mesh"),
    ],
)
def test_fit_names_the_mistake(mistake, error, message):
    with pytest.raises(error, match=message):
        jaxrnn.fit(**{"model": WEIGHT, "loss": loss, "optimizer": optax.sgd(1), "batches": [BATCH]} | mistake)


def test_an_empty_batch_need_not_read_the_weights():
    fitted = jaxrnn.fit(WEIGHT, lambda w, batch, key: batch.sum(), optax.sgd(1), [BATCH[:, :0]])
    np.testing.assert_array_equal(fitted.model, WEIGHT)


def test_evaluate_does_not_take_rows_for_batches():
    with pytest.raises(TypeError, match=r"use \[batch\]"):
        jaxrnn.training.evaluate(WEIGHT, loss, BATCH)
