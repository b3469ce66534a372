"""`Bidirectional`: its merges and its pair of states."""

import numpy as np
import pytest
from support import assert_close, drawn, normal
from user_cells import Sum

import jaxrnn
from jaxrnn import Bidirectional

XS = np.float32([1, 2, 4, np.nan])


@pytest.mark.parametrize(
    ("merge", "expected"),
    [
        ("concat", [[1, 7], [3, 6], [7, 4], [0, 0]]),
        ("sum", [8, 9, 11, 0]),
        ("mean", [4, 4.5, 5.5, 0]),
        (lambda forward, backward: {"gap": forward - backward + 1}, {"gap": [-5, -2, 4, 0]}),
    ],
    ids=["concat", "sum", "mean", "function"],
)
def test_merges(merge, expected):
    assert_close(jaxrnn.scan(Bidirectional(Sum(), Sum(), merge), XS, lengths=3), ((7, 7), expected))


def test_each_direction_starts_from_its_own_state_in_the_piece_that_it_reads_first():
    state = np.float32(10), np.float32(100)
    results = jaxrnn.scan(Bidirectional(Sum(), Sum()), XS, lengths=3, resets=[0, 0, 1, 1], state=state)
    assert_close(results, ((4, 3), [[11, 3], [13, 2], [4, 104], [0, 0]]))


def test_an_unknown_merge():
    with pytest.raises(ValueError, match=r"merge must be one of 'concat'.*'ave'"):
        Bidirectional(Sum(), Sum(), "ave")


def test_sizes_that_cannot_be_added_are_not_broadcast():
    layer = Bidirectional(drawn(jaxrnn.Elman.init, 3, 4), drawn(jaxrnn.Elman.init, 3, 1), "sum")
    with pytest.raises(ValueError, match=r"cannot add outputs of shapes \(4,\) and \(1,\)"):
        jaxrnn.scan(layer, normal(2, 3))
