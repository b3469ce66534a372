"""`Embedding`: an id is never clamped or wrapped."""

import jax
import numpy as np
import oracles
import pytest
from support import assert_close, drawn

import jaxrnn

EMBEDDING = drawn(jaxrnn.Embedding.init, 7, 3)
MODEL = jaxrnn.Stack((EMBEDDING, drawn(jaxrnn.GRU.init, 3, 5)))


@pytest.mark.parametrize("bad", [-1, 7, 2**32 + 1])
@pytest.mark.parametrize("run", [jaxrnn.scan, jaxrnn.step, jaxrnn.encode], ids=lambda f: f.__name__)
def test_a_concrete_id_out_of_range(run, bad):
    with pytest.raises(ValueError, match=rf"ids must be in 0\.\.6, but got {bad} at \[1, 0\]"):
        run(MODEL, np.int64([[0, 6], [bad, 1]]))


@pytest.mark.parametrize("time_major", [False, True])
def test_only_ids_at_real_steps_are_checked(time_major):
    ids, mask = np.int32([[1, -5, 2], [3, 99, 99]]), np.array([[1, 0, 1], [1, 1, 1]], bool)

    def run(lengths):
        xs, flags = (ids.T, mask.T) if time_major else (ids, mask)
        return jaxrnn.scan(MODEL, xs, mask=flags, lengths=lengths, time_major=time_major)[0]

    assert_close(run([3, 1]), oracles.scan(MODEL, ids, mask=mask, lengths=np.int32([3, 1]))[0])
    with pytest.raises(ValueError, match="but got 99"):
        run([3, 2])


def test_a_traced_id_out_of_range_turns_its_row_to_nan():
    ids = np.int32([[1, -1, 2], [1, 7, 2], [1, 6, 2]])
    (_, state), ys = jax.device_get(jax.jit(jaxrnn.scan)(MODEL, ids))
    assert np.isnan(state[:2]).all()
    assert np.isnan(ys[:2, 1:]).all()
    assert_close(ys[2:], oracles.scan(MODEL, ids[2:])[1])


@pytest.mark.parametrize("dtype", [np.float32, bool])
def test_ids_must_be_integers(dtype):
    with pytest.raises(TypeError, match="integer ids"):
        jaxrnn.scan(MODEL, np.ones((2, 3), dtype))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_narrow_ids_in_a_table_larger_than_their_type(dtype):
    layer, ids = drawn(jaxrnn.Embedding.init, 300, 2), np.array([0, np.iinfo(dtype).max], dtype)
    assert_close(jaxrnn.scan(layer, ids)[1], layer.table[ids])
