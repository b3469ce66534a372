"""Scoring and decoding, against a small Elman network worked out in NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn
from jaxrnn import language

TABLE, U, W, V = (np.random.default_rng(n).normal(size=(3, 3)).astype(np.float32) for n in (1, 2, 3, 14))
MODEL = jaxrnn.Stack((jaxrnn.Embedding(TABLE), jaxrnn.Elman(U, W), jaxrnn.Linear(V)))
PROMPTS, LENGTHS = jaxrnn.pad([[1, 2, 0], [2], []], value=-1)
KEY = jax.random.key(0)


def log_probabilities(ids):
    """Row t is the distribution of the token after ids[t]."""
    h, rows = np.zeros(3), []
    for token in ids:
        h = np.tanh(TABLE[token] @ U + h @ W)
        rows.append(h @ V - np.log(np.exp(h @ V).sum()))
    return np.array(rows)


def score(before, tokens):
    return log_probabilities([*before, *tokens])[len(before) - 1 + np.arange(len(tokens)), list(tokens)].sum()


def fixed(*probabilities):
    return jaxrnn.Embedding(jnp.log(jnp.array([probabilities] * len(probabilities))))


def test_all_sequences_of_one_length_sum_to_one():
    sequences = np.array(list(itertools.product(range(3), repeat=4)))
    log_p = language.log_prob(MODEL, sequences, start=0)
    np.testing.assert_allclose(log_p, [score([0], row) for row in sequences], rtol=1e-5)
    np.testing.assert_allclose(np.exp(log_p).sum(), 1, rtol=1e-5)


def test_padding_counts_for_nothing():
    terms = language.log_prob(MODEL, PROMPTS, start=1, lengths=LENGTHS, per_token=True)
    expected = [score([1], [1, 2, 0]), score([1], [2]), 0]
    np.testing.assert_allclose(terms.sum(-1), expected, rtol=1e-5)
    perplexity = language.perplexity(MODEL, PROMPTS, start=1, lengths=LENGTHS)
    np.testing.assert_allclose(perplexity, np.exp(-sum(expected) / 4), rtol=1e-5)


def test_a_long_text_is_scored_as_one_run():
    model = jaxrnn.Stack((jaxrnn.Embedding(TABLE), jaxrnn.Elman(U, W / 4), jaxrnn.Linear(V)))
    tokens = np.random.default_rng(0).integers(3, size=601)
    expected = -jaxrnn.cross_entropy(jaxrnn.scan(model, np.r_[0, tokens[:-1]])[1], tokens, reduction="none")
    np.testing.assert_allclose(language.log_prob(model, tokens, start=0, per_token=True), expected, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 1, "key": KEY}, {"top_p": 1e-6, "key": KEY}])
def test_greedy_decoding_goes_on_from_each_prompt(options):
    tokens = language.generate(MODEL, PROMPTS, 5, lengths=LENGTHS, start=0, **options).tokens
    for row, ids in zip(tokens.tolist(), ([0, 1, 2, 0], [0, 2], [0]), strict=True):
        assert row == log_probabilities(ids + row)[len(ids) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 0, 5, 4]),
        ({"temperature": 0.5}, [1, 0, 25, 16]),
        ({"top_k": 2}, [0, 0, 5, 4]),
        ({"top_p": 0.6, "top_k": 9}, [0, 0, 5, 4]),
    ],
)
def test_samples_follow_the_distribution(options, weights):
    tokens = language.generate(fixed(0.1, 0, 0.5, 0.4), np.zeros((100, 1), int), 100, key=KEY, **options).tokens
    shares = np.bincount(tokens.ravel(), minlength=4) / tokens.size
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.02)
    assert not shares[np.equal(weights, 0)].any()


def test_stop_ends_each_row_on_its_own():
    count = jaxrnn.Embedding(jnp.roll(jnp.eye(5), 1, axis=1))
    generated = language.generate(count, [[0], [2], [3]], 7, stop=3)
    assert generated.lengths.tolist() == [3, 1, 5]
    assert generated.tokens.tolist() == [[1, 2, 3, 3, 3, 3, 3], [3] * 7, [4, 0, 1, 2, 3, 3, 3]]


def test_generating_in_two_parts_equals_one():
    first = language.generate(MODEL, [1], 3)
    second = language.generate(MODEL, first.tokens[-1:], 3, state=first.state)
    assert first.tokens.tolist() + second.tokens.tolist() == language.generate(MODEL, [1], 6).tokens.tolist()


def test_an_encoder_steers_decoding_through_state_and_context():
    def read(_, place, token, *, context):
        return place + 1, 9 * jax.nn.one_hot(context[place], 4)

    copier = jaxrnn.as_cell(read, None, lambda _: jnp.int32(0), input_rank=0)
    options = {"start": 0, "state": jnp.array([0, 1]), "context": jnp.array([[1, 2, 3], [3, 0, 1]])}
    empty, expected = np.zeros((2, 0), int), [[1, 2], [0, 1]]
    assert language.generate(copier, empty, 2, **options).tokens.tolist() == expected
    assert language.beam_search(copier, empty, 2, **options).tokens[:, 0].tolist() == expected
    assert language.perplexity(copier, expected, **options) < 1.01


@pytest.mark.parametrize(("stop", "penalty"), [(None, 0.0), (1, 0.0), (1, 1.0)])
def test_a_wide_beam_ranks_all_sequences_as_brute_force_does(stop, penalty):
    beams = language.beam_search(
        MODEL, PROMPTS, 3, width=27, lengths=LENGTHS, start=0, stop=stop, length_penalty=penalty
    )
    ends = {row[: row.index(stop) + 1] if stop in row else row for row in itertools.product(range(3), repeat=3)}
    for tokens, lengths, log_p, prompt in zip(*map(np.asarray, beams), ([0, 1, 2, 0], [0, 2], [0]), strict=True):
        ranked = sorted(ends, key=lambda row: -score(prompt, row) / len(row) ** penalty)
        assert [tuple(row[:n]) for row, n in zip(tokens, lengths, strict=True)][: len(ends)] == ranked
        np.testing.assert_allclose(log_p[: len(ends)], [score(prompt, row) for row in ranked], atol=1e-5)
        assert np.isneginf(log_p[len(ends) :]).all()


def test_beams_that_all_stop_early_keep_their_tokens():
    beams = language.beam_search(fixed(0.3, 0.7), [0], 9, width=2, stop=1)
    assert beams.tokens.tolist() == [[1] * 9, [0] + [1] * 8]
    np.testing.assert_allclose(np.exp(beams.log_prob), [0.7, 0.21], rtol=1e-5)


def test_nan_logits_never_become_a_plausible_token():
    broken = fixed(0.5, np.nan)
    assert language.generate(broken, [0], 2, key=KEY).tokens.tolist() == [-1, -1]
    assert language.beam_search(broken, [0], 2, width=2).tokens[0].tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "Pass start"),
        ([3], {}, r"0\.\.2"),
        ("abc", {}, "Vocabulary.encode"),
        ([[1], [1, 2]], {}, "jaxrnn.pad"),
        ([1], {"start": 7}, r"0\.\.2"),
        ([1], {"stop": 3}, "stop must be"),
        ([1], {"temperature": 0.5}, "need a key"),
        ([1], {"temperature": -1, "key": KEY}, "temperature"),
        ([1], {"top_p": 90, "key": KEY}, "top_p"),
    ],
)
def test_bad_input_is_named(prompt, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        language.generate(MODEL, prompt, 2, **options)


def test_a_model_that_looks_ahead_has_no_probability():
    with pytest.raises(TypeError, match="Bidirectional"):
        language.log_prob(jaxrnn.Bidirectional(MODEL, MODEL, "sum"), [1, 2], start=0)
