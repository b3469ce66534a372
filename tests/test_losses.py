"""The three losses, against their formulas on only the real entries."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from support import assert_close, normal

import jaxrnn

MASK = np.array([[1, 1, 0], [0, 1, 0]], bool)
SCORES, LABELS = normal(2, 3, 4), np.int32([[0, 3, 1], [2, 2, 1]])


def log_softmax(scores):
    return scores - np.log(np.exp(scores).sum(-1, keepdims=True))


# Each loss with its targets and its formula.
LOSSES = {
    "labels": (jaxrnn.cross_entropy, LABELS, lambda s, t: -(np.eye(4)[t] * log_softmax(s)).sum(-1)),
    "probabilities": (
        jaxrnn.cross_entropy,
        np.exp(log_softmax(normal(2, 3, 4, seed=1))),
        lambda s, t: -(t * log_softmax(s)).sum(-1),
    ),
    "l1": (jaxrnn.l1_loss, normal(2, 3, 4, seed=1), lambda s, t: abs(s - t)),
    "l2": (jaxrnn.l2_loss, normal(2, 3, 4, seed=1), lambda s, t: (s - t) ** 2),
}
each_loss = pytest.mark.parametrize(("loss", "targets", "formula"), LOSSES.values(), ids=LOSSES)


def with_junk(array, mask):
    array = array.copy()
    array[~mask] = np.nan if array.dtype.kind == "f" else -100
    return array


@functools.cache
def with_gradient(loss):
    return jax.jit(jax.value_and_grad(loss))


@each_loss
@pytest.mark.parametrize("mask", [None, MASK, np.array([False, True])], ids=["no-mask", "steps", "rows"])
def test_reductions_count_only_real_entries(loss, targets, formula, mask):
    real = np.ones(2, bool) if mask is None else mask
    expected = formula(SCORES.astype(np.float64), targets)
    expected[~real] = 0
    run = jax.jit(lambda *arrays: tuple(loss(*arrays, mask=mask, reduction=how) for how in ("none", "sum", "mean")))
    assert_close(
        run(with_junk(SCORES, real), with_junk(targets, real)), (expected, expected.sum(), expected[real].mean())
    )


@each_loss
def test_gradients_match_finite_differences_and_are_zero_where_masked(loss, targets, formula):
    gradient = np.asarray(with_gradient(loss)(with_junk(SCORES, MASK), with_junk(targets, MASK), mask=MASK)[1])
    direction = normal(2, 3, 4, seed=2).astype(np.float64)
    assert_close(
        (gradient * direction).sum(), oracles.slope(lambda s: formula(s, targets)[MASK].mean(), SCORES, direction)
    )
    assert not gradient[~MASK].any()


@each_loss
def test_an_empty_mask_gives_zero_and_zero_gradients(loss, targets, formula):
    mask = np.zeros_like(MASK)
    results = with_gradient(loss)(with_junk(SCORES, mask), with_junk(targets, mask), mask=mask)
    assert_close(results, (0, np.zeros_like(SCORES)), tolerance=0)


@each_loss
def test_half_precision_is_summed_in_float32(loss, targets, formula):
    scores = np.tile(SCORES, (500, 1, 1)).astype(jnp.bfloat16)
    targets = np.concatenate([targets if targets.dtype.kind == "i" else targets.astype(jnp.bfloat16)] * 500)
    value = jax.jit(functools.partial(loss, reduction="sum"))(scores, targets)
    assert value.dtype == np.float32
    assert_close(
        value, formula(np.float64(scores), targets if targets.dtype.kind == "i" else np.float64(targets)).sum()
    )


@each_loss
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": MASK.T}, r"mask must cover the leading axes.*\(3, 2\)"),
        ({"mask": np.int32([2, 1])}, "mask must hold only booleans"),
        ({"reduction": "average"}, "reduction must be.*'average'"),
    ],
    ids=["mask-shape", "lengths-as-mask", "reduction"],
)
def test_bad_options(loss, targets, formula, options, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(functools.partial(loss, **options), SCORES, targets)


@pytest.mark.parametrize("loss", [jaxrnn.l1_loss, jaxrnn.l2_loss, jaxrnn.cross_entropy])
def test_shapes_are_never_broadcast(loss):
    with pytest.raises(ValueError, match=r"\(3, 1\).*\(3,\)"):
        loss(normal(3, 1), normal(3))


def test_the_gradient_of_l1_at_zero_is_zero():
    assert_close(with_gradient(jaxrnn.l1_loss)(np.float32([1, 2, 3]), np.float32([1, 0, 9]))[1], [0, 1 / 3, -1 / 3])


@pytest.mark.parametrize("targets", [np.int32([0]), np.float32([[1, 0, 0]])], ids=["labels", "probabilities"])
def test_an_impossible_class_with_probability_zero_adds_nothing(targets):
    results = with_gradient(jaxrnn.cross_entropy)(np.float32([[0, -np.inf, 0]]), targets)
    assert_close(results, (np.log(2), [[-0.5, 0, 0.5]]))


def test_huge_logits_do_not_overflow():
    assert_close(with_gradient(jaxrnn.cross_entropy)(np.float32([[1e4, -1e4, 0]]), np.int32([2])), (1e4, [[1, 0, -1]]))


@pytest.mark.parametrize("bad", [-1, 4, -100])
def test_a_bad_label_is_an_error_or_nan_unless_it_is_masked(bad):
    labels = np.where(MASK, LABELS, bad).astype(np.int32)
    assert_close(jaxrnn.cross_entropy(SCORES, labels, mask=MASK), jaxrnn.cross_entropy(SCORES, LABELS, mask=MASK))
    with pytest.raises(ValueError, match=rf"targets must be in 0\.\.3, but got {bad}"):
        jaxrnn.cross_entropy(SCORES, labels)
    assert np.isnan(with_gradient(jaxrnn.cross_entropy)(SCORES, labels)[0])
