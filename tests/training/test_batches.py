import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrnn
from jaxrnn import training


def test_pad_keeps_features_and_type_even_after_an_empty_row():
    xs, lengths = jaxrnn.pad([[], np.ones((2, 3), np.float16)], length=4, value=np.nan)
    assert (xs.shape, xs.dtype, lengths.tolist()) == ((2, 4, 3), np.float16, [0, 2])
    assert np.isnan(xs).sum() == 18


def test_pad_gives_each_part_of_a_pytree_its_lengths():
    examples = [{"from": [1, 2], "to": [3], "label": 7}, {"from": [4], "to": [5, 6, 7], "label": 8}]
    arrays, lengths = jaxrnn.pad(examples)
    assert {name: a.tolist() for name, a in arrays.items()} == {
        "from": [[1, 2], [4, 0]],
        "to": [[3, 0, 0], [5, 6, 7]],
        "label": [7, 8],
    }
    assert (lengths["from"].tolist(), lengths["to"].tolist(), lengths["label"]) == ([2, 1], [1, 3], None)


def test_pad_takes_sentences_of_words_of_letters():
    examples = [([[1, 2], [], [3]], [9, 8, 7]), ([], [])]
    (letters, _), ((words, word_lengths), _) = jaxrnn.pad(examples, levels=(2, 1))
    assert letters.tolist() == [[[1, 2], [0, 0], [3, 0]], [[0, 0]] * 3]
    assert (words.tolist(), word_lengths.tolist()) == ([3, 0], [[2, 0, 1], [0, 0, 0]])


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        ([], {}, "no examples"),
        ([[1, 2]], {"length": 1}, "a sequence has 2 steps"),
        ([[[1], [2, 3]]], {}, "levels=2"),
        ([[1]], {"levels": 2}, "must be a list"),
        ([(1, 2), (3,)], {}, "A tuple is a structure"),
        (["ab", "c"], {}, "Vocabulary"),
        ([[1]], {"value": np.nan}, "cannot hold"),
        ([np.ones(1, np.uint8)], {"value": -1}, "cannot hold"),
    ],
)
def test_pad_names_bad_input(examples, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxrnn.pad(examples, **options)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=60), st.integers(1, 9), st.integers(1, 4))
def test_buckets_hold_every_example_once_in_few_shapes(sizes, batch_size, buckets):
    examples = [([index] * size, index) for index, size in enumerate(sizes)]
    batches = training.bucketed_batches(examples, batch_size, buckets=buckets)
    both = [*batches, *batches]
    found = [(row[:n].tolist(), i) for (xs, ids), (ns, _) in both for row, n, i in zip(xs, ns, ids, strict=True)]
    assert sorted(found) == sorted(2 * examples)
    assert len(both) == 2 * len(batches) == 2 * -(-len(sizes) // batch_size)
    assert len({xs.shape for (xs, _), _ in both}) <= buckets + 1


def test_one_long_example_does_not_pad_the_others():
    batches = training.bucketed_batches([[1] * 3] * 99 + [[1] * 1000], 4, buckets=2)
    assert sum(xs.size for xs, _ in batches) == 96 * 3 + 4 * 1000


def test_each_pass_has_a_new_order_that_its_epoch_repeats():
    def order(batches):
        return [xs.tolist() for xs, _ in batches]

    batches = training.bucketed_batches([[n] for n in range(20)], 4)
    assert order(batches) == order(batches(0)) != order(batches(1)) == order(batches)


@given(st.integers(2, 50), st.integers(1, 7), st.integers(1, 9))
def test_stream_windows_cover_the_stream_in_order(time, batch_size, steps):
    windows = list(training.stream_windows(np.arange(time), batch_size, steps))
    for part in 0, 1:
        rows = [window[part][row, : window[2][row]] for row in range(batch_size) for window in windows]
        assert np.concatenate(rows).tolist() == list(range(part, time - 1 + part))
    assert {inputs.shape for inputs, _, _ in windows} == {(batch_size, steps)}


def test_sliding_windows_cover_every_start():
    batches = training.sliding_windows({"t": np.arange(12)}, 3, 2, 3, stride=2)
    rows = np.concatenate([np.hstack([inputs["t"], targets["t"]]) for inputs, targets in batches])
    assert sorted(rows.tolist()) == [list(range(start, start + 5)) for start in (0, 2, 4, 6)]
    with pytest.raises(ValueError, match="at least 5 steps"):
        training.sliding_windows(np.arange(4), 3, 2, 3)
