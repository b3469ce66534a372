"""`length_mask` and `resets_from_dones`."""

import numpy as np
import pytest

import jaxrnn


@pytest.mark.parametrize("lengths", [2, [0, 3], [[0, 1], [2, 3]]], ids=str)
def test_length_mask(lengths):
    expected = np.arange(3) < np.array(lengths)[..., None]
    np.testing.assert_array_equal(jaxrnn.length_mask(lengths, 3), expected, strict=True)
    np.testing.assert_array_equal(jaxrnn.length_mask(lengths, 3, time_major=True), np.moveaxis(expected, -1, 0))


@pytest.mark.parametrize(("lengths", "error"), [([4], ValueError), ([-1], ValueError), ([1.5], TypeError)])
def test_length_mask_refuses_bad_lengths(lengths, error):
    with pytest.raises(error, match="lengths must be"):
        jaxrnn.length_mask(lengths, 3)


def test_resets_from_dones_carries_the_last_flag_into_the_next_chunk():
    dones, previous = np.float32([[0, 1, 1], [1, 0, 0]]), np.array([True, False])
    expected = np.array([[1, 0, 1], [0, 1, 0]], bool)
    np.testing.assert_array_equal(jaxrnn.resets_from_dones(dones, previous), expected, strict=True)
    np.testing.assert_array_equal(jaxrnn.resets_from_dones(dones.T, previous, time_major=True), expected.T)


@pytest.mark.parametrize(
    ("dones", "previous", "message"),
    [(True, False, "time axis"), ([[0, 1]], [0, 1], r"batch shape \(1,\)"), ([0, 2], False, "only booleans")],
)
def test_resets_from_dones_refuses_bad_flags(dones, previous, message):
    with pytest.raises(ValueError, match=message):
        jaxrnn.resets_from_dones(dones, previous)
