import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn

XS = np.array([[1, 2, 3], [4, np.nan, np.nan]], np.float32)[..., None]
LENGTHS = np.array([3, 1], np.int32)


def decay(rate=0.5):
    return jaxrnn.as_cell(lambda w, h, x: (w * h + x,) * 2, jnp.asarray(rate), lambda w: jnp.zeros(1))


def test_each_row_goes_on_from_its_own_end():
    _, ys = jaxrnn.rollout(decay(), XS, 3, lengths=LENGTHS)
    assert ys[..., 0].tolist() == [[4.25, 6.375, 9.5625], [4, 6, 9]]


def test_a_rollout_goes_on_from_its_state_and_last_prediction():
    state, first = jaxrnn.rollout(decay(), XS[0], 2)
    assert jaxrnn.rollout(decay(), first[-1:], 1, state=state)[1].tolist() == [[9.5625]]


def test_gradients_flow_through_what_is_fed_back():
    # From the input 4, the third prediction is 4 (1 + w)^2.
    gradient = jax.grad(lambda w: jaxrnn.rollout(decay(w), XS, 3, lengths=LENGTHS)[1][1, 2, 0])(0.5)
    assert gradient == 12


def test_feed_joins_outputs_to_what_is_known():
    add = jaxrnn.Linear(jnp.ones((2, 1)))
    known = np.array([[[10.0], [100.0], [1000.0]]], np.float32)
    _, ys = jaxrnn.rollout(add, jnp.ones((1, 1, 2)), 3, known=known, feed=lambda y, k: jnp.concatenate([y, k]))
    assert ys.ravel().tolist() == [2, 12, 112]


def test_a_key_draws_new_masks_at_each_step():
    model = jaxrnn.Stack((jnp.ones_like, jaxrnn.Dropout(0.5)), input_rank=1)
    _, ys = jaxrnn.rollout(model, jnp.ones((1, 32)), 2, key=jax.random.key(0))
    assert (ys[0] != ys[1]).any()


def test_a_traced_length_out_of_range_spoils_only_its_row():
    _, ys = jax.jit(lambda lengths: jaxrnn.rollout(decay(), jnp.ones((3, 2, 1)), 2, lengths=lengths))(np.r_[0, 2, 3])
    assert np.isnan(ys).all((1, 2)).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (jaxrnn.Linear(np.ones((1, 2), np.float32)), {}, "pass a feed"),
        (decay(), {"lengths": [3, 0]}, "length 0"),
        (decay(), {"lengths": [3, 4]}, r"0\.\.3"),
        (decay(), {"known": np.ones((2, 2))}, "known needs feed"),
        (decay(), {"known": np.ones((2, 5)), "feed": jnp.add}, "known must lead"),
        (jaxrnn.Bidirectional(decay(), decay()), {}, "Bidirectional"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxrnn.rollout(model, XS, 2, **options)
