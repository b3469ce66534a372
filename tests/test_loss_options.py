import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn

LOGITS = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
LABELS = np.array([[0, 3, 1], [2, 2, -100]], np.int32)
MASK = LABELS >= 0
WEIGHTS = np.array([0.5, 2, 0, 1], np.float32)


@pytest.mark.parametrize("smoothing", [0.0, 0.2, 1.0])
@pytest.mark.parametrize("labelled", [True, False])
def test_weights_and_smoothing_follow_the_formula(smoothing, labelled):
    one_hot = np.eye(4, dtype=np.float32)[LABELS.clip(0)]
    log_p = LOGITS - np.log(np.exp(LOGITS).sum(-1, keepdims=True))
    expected = -(WEIGHTS * ((1 - smoothing) * one_hot + smoothing / 4) * log_p)[MASK].sum() / 5
    options = {"mask": MASK, "class_weights": WEIGHTS, "label_smoothing": smoothing}
    targets = LABELS if labelled else one_hot
    np.testing.assert_allclose(jaxrnn.cross_entropy(LOGITS, targets, **options), expected, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(jaxrnn.cross_entropy)(LOGITS, targets, **options), expected, rtol=1e-5)


def test_each_step_equals_torch():
    torch = pytest.importorskip("torch")
    logits, labels, weight = map(torch.tensor, (LOGITS.reshape(6, 4), LABELS.ravel().astype(np.int64), WEIGHTS))
    expected = torch.nn.functional.cross_entropy(logits, labels, weight, reduction="none", label_smoothing=0.1)
    losses = jaxrnn.cross_entropy(
        LOGITS, LABELS, mask=MASK, reduction="none", class_weights=WEIGHTS, label_smoothing=0.1
    )
    np.testing.assert_allclose(losses.ravel(), expected.numpy(), rtol=1e-5)


def test_an_impossible_class_of_weight_zero_costs_nothing():
    def loss(logits):
        return jaxrnn.cross_entropy(logits, 0, class_weights=[1, 1, 0], label_smoothing=0.3)

    value, gradient = jax.value_and_grad(loss)(jnp.array([0, 0, -jnp.inf]))
    np.testing.assert_allclose(value, 0.9 * np.log(2), rtol=1e-6)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize(
    "options", [{"label_smoothing": 10}, {"class_weights": [1, 1]}, {"class_weights": [1, 1, np.inf, 1]}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        jaxrnn.cross_entropy(LOGITS, LABELS, mask=MASK, **options)
