"""What people who come from torch, Keras or Flax get wrong. Each mistake is named, or gives the right result."""

import copy
import pickle

import catalog
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, drawn, normal

import jaxrnn
from jaxrnn import (
    GRU,
    LSTM,
    Bidirectional,
    Dropout,
    Elman,
    Embedding,
    Linear,
    Stack,
    analysis,
    as_cell,
    as_layer,
    cross_entropy,
    l2_loss,
    length_mask,
    pad,
    rollout,
    scan,
    training,
)
from jaxrnn.language import Vocabulary, beam_search, generate, perplexity
from jaxrnn.storage.names import FUNCTIONS

KEY, XS, LOGITS = jax.random.key(0), normal(2, 4, 3), normal(2, 4, 7)
IDS, LENGTHS = np.int32([[1, 2, 3, 4], [5, 6, 0, 0]]), np.int32([4, 2])
MASK, ONE_HOT = IDS > 0, np.eye(7, dtype=np.float32)[IDS]
CELL, TABLE, HEAD = drawn(GRU.init, 3, 3), drawn(Embedding.init, 7, 3), drawn(Linear.init, 3, 7)
MODEL = Stack((TABLE, CELL, HEAD))
ECHO = as_cell(lambda _, h, x: (h, x), (), lambda _: 0.0, input_rank=0)
GAPS = np.ma.masked_equal([1, -999, 3, 4], -999)


def cell_with(**members):
    return type("Mine", (jaxrnn.Cell,), members)


MISTAKES = {
    "making a layer": [
        (lambda: scan(LSTM(3, 5), XS), r"input_weight .* int.*LSTM\.init\(key, input_size, hidden_size\)"),
        (lambda: LSTM(input_size=3, hidden_size=5), r"LSTM\.init\(key, input_size, hidden_size\)"),
        (lambda: Embedding(7, 3), r"Embedding\.init\(key, vocabulary_size, size\)"),
        (lambda: GRU.init(3, 5), r"GRU\.init\(key, input_size, hidden_size\)"),
        (lambda: LSTM.init(0, 3, 5), "key must be one key.* is 0"),
        (lambda: Embedding.init(None, 7, 3), "key must be one key.* is None"),
        (lambda: Stack.init(np.random.default_rng(0), LSTM, 3, (5,)), "key must be one key"),
        (lambda: LSTM.init(KEY, 3, 5, num_layers=2), r"no option 'num_layers'.*Stack\.init"),
        (lambda: Elman.init(KEY, 3, 5, activation="relu"), r"activation must be a function, such as jax\.nn\.relu"),
        (lambda: Linear.init(KEY, 3, 5, weight_init="glorot_uniform"), "initialiser.*but is 'glorot_uniform'"),
        (lambda: Linear.init(KEY, 3, 5, weight_init=jax.nn.initializers.normal), "with its parentheses"),
        (lambda: Linear.init(KEY, 3, 5, weight_init=jax.nn.initializers.he_normal), "with its parentheses"),
        (lambda: Linear.init(KEY, 3, 5, bias_init=lambda *_: jnp.ones(1)), r"the shape asked for, \(5,\)"),
        (lambda: Dropout(0.5, 0.2), "variational must be True or False"),
    ],
    "joining layers": [
        (lambda: Stack.init(KEY, "LSTM", 3, (5,)), "cell must be a class of cell"),
        (lambda: Stack.init(KEY, LSTM, 3, (5,), bidirectional="sum"), "bidirectional must be True or False"),
        (lambda: Stack({"rnn": CELL}), "takes a sequence of layers"),
        (lambda: scan(Stack((TABLE, CELL), HEAD), IDS), "input_rank must be an integer, but is Linear"),
        (lambda: scan(Stack((CELL, "relu")), XS), r"layers\[1\] must be a jaxrnn\.Cell, but is 'relu'"),
        (lambda: scan(Stack((CELL, None)), XS), r"layers\[1\] must be a jaxrnn\.Cell, but is None"),
        (lambda: scan(Stack((TABLE, [CELL, CELL])), IDS), r"layers\[1\] must be a jaxrnn\.Cell.*Stack"),
        (lambda: scan(Bidirectional(CELL, "sum"), XS), r"backward must be a jaxrnn\.Cell"),
        (lambda: scan(Bidirectional(GRU, GRU), XS), r"forward must be a jaxrnn\.Cell, but is <class"),
        (lambda: Bidirectional(CELL), r"\(forward, backward, merge\)"),
        (lambda: scan(jaxrnn.Tied(TABLE.table, CELL), IDS), r"embedding must be a jaxrnn\.Cell"),
    ],
    "weights from elsewhere": [
        (lambda: scan(GRU(normal(9, 3), normal(9, 3)), XS), r"input_weight \(in, 3H\).*\(9, 3\).*Transpose"),
        (lambda: scan(CELL.replace(bias=normal(2, 9)), XS), r"bias \(3H\).*\(2, 9\)"),
        (lambda: scan(CELL.replace(bias=normal(1)), XS), r"bias \(3H\).*\(1,\)"),
        (lambda: scan(Linear(normal(3, 5), normal(5, 1)), XS), r"bias \(out\).*\(5, 1\)"),
        (lambda: scan(Linear(normal(3, 1), normal(5)), XS), r"shapes are \(3, 1\), \(5,\)"),
        (lambda: scan(jaxrnn.Tied(TABLE, CELL, normal(1)), IDS), "bias must have one entry for each id"),
        (lambda: scan(Embedding(np.eye(7, dtype=np.int32)), IDS), "table must be floating-point"),
    ],
    "writing a cell": [
        (lambda: cell_with(__call__=lambda self, x, h: (h, x)), r"the state and then the input, but takes \(x, h\)"),
        (lambda: as_cell(lambda _, x, carry: (carry, x), (), abs), "the state and then the input"),
        (lambda: as_cell(lambda h, x: (h, x), (), abs), r"\(params, state, x\), but takes \(h, x\)"),
        (lambda: as_cell(lambda _, h, x: (h, x), (), lambda: 0.0), r"start must be a function of \(params\)"),
        (lambda: scan(cell_with(__call__=lambda self, x: x)(), XS), r"__call__\(state, x\) -> \(new_state, output\)"),
        (lambda: scan(cell_with(__call__=lambda self, h, x: (h + x, h))(), XS), "Mine has no initial_state"),
        (lambda: cell_with(w=normal(3))(normal(3)), "annotated fields"),
        (lambda: scan(as_layer(jnp.add, 1.0, input_rank=-1), XS), "input_rank must be at least 0"),
    ],
    "running": [
        (lambda: MODEL(IDS), r"jaxrnn\.scan\(layer, xs\)"),
        (lambda: CELL(XS[:, 0], XS[:, 0]), r"one example: for a batch, use jaxrnn\.step"),
        (lambda: scan(XS, CELL), r"must be a jaxrnn\.Cell, but is float32 of shape \(2, 4, 3\)"),
        (lambda: scan(MODEL, "hello"), "xs must be a JAX or NumPy array.*Vocabulary"),
        (lambda: scan(MODEL, pad([[1, 2], [3]])), "one part of a pair that scan or pad returned"),
        (lambda: scan(CELL, [XS[0], XS[1]]), r"jaxrnn\.pad"),
        (lambda: scan(CELL, XS, lengths=MASK), "lengths counts each row's steps and mask flags each step"),
        (lambda: scan(CELL, XS, lengths=(LENGTHS, None)), "lengths must be one array"),
        (lambda: scan(CELL, XS, key={"dropout": KEY}), "key must be one key"),
        (lambda: scan(CELL, XS, time_major="False"), "time_major must be True or False"),
        (lambda: jax.jit(scan)(CELL, XS, reverse=True), "reverse must be .* static under jit"),
        (lambda: scan(ECHO, np.int64([1_700_000_000_000])), "xs must fit int32, but got 1700000000000"),
        (lambda: scan(ECHO, XS[0, 0], context=np.array(2**40)), "context must fit int32"),
        (lambda: jaxrnn.initial_state(CELL, XS), "size in batch_shape must be an integer"),
        (lambda: length_mask(4, LENGTHS), r"length_mask\(lengths, steps\): steps.* must be an integer"),
        (lambda: jax.jit(lambda n: length_mask(n, n.max()))(LENGTHS), "the size of the time axis.* traced"),
        (lambda: rollout(CELL, 3, XS), "steps must be an integer"),
        (lambda: rollout(CELL, XS, 3, lengths=MASK[:, 0]), "lengths must be integers"),
        (lambda: rollout(CELL, XS, 3, feed=lambda y: y, known=normal(2, 3)), r"feed must be .* \(y, known_t\)"),
        (lambda: analysis.gradient_flow(CELL, XS, lambda ys: ys.sum()), r"loss must be a function of \(state, ys\)"),
    ],
    "losses": [
        (lambda: cross_entropy(ONE_HOT, LOGITS), r"must be probabilities.*The order is \(logits, targets\)"),
        (lambda: cross_entropy(normal(2, 4), np.float32(IDS)), "must be probabilities.*labels are integers"),
        (lambda: cross_entropy(LOGITS, ONE_HOT * MASK[..., None]), r"at \[1, 2\].*left out with mask"),
        (lambda: cross_entropy(normal(2, 1), np.float32([[0], [1]])), "two or more classes"),
        (lambda: cross_entropy(scan(MODEL, IDS), IDS), "logits must be one array.*pair that scan"),
        (lambda: cross_entropy(LOGITS, IDS, class_weights={0: 2.0}), "class_weights must be an array"),
        (lambda: l2_loss(normal(4), GAPS), "targets is a masked array"),
    ],
    "language": [
        (lambda: generate(MODEL, IDS, 3, stop=True), r"stop, an id such as Vocabulary\.stop, must be an integer"),
        (lambda: generate(MODEL, IDS, 3, start=True), r"start, an id such as Vocabulary\.start, must be an integer"),
        (lambda: generate(MODEL, IDS, 3, stop=[1, 2]), "stop.* must be an integer"),
        (lambda: generate(MODEL, IDS, 3, key=0), "key must be one key"),
        (lambda: beam_search(MODEL, IDS, 3, length_penalty=None), "length_penalty must be a finite number"),
        (lambda: perplexity(LOGITS, IDS, start=0), r"model must be a jaxrnn\.Cell"),
        (lambda: Vocabulary({"b": 1, "a": 0}), "must be a list, but are a dict"),
        (lambda: Vocabulary({"b", "a"}), "must be a list, but are a set"),
        (lambda: Vocabulary.build(b"text"), "texts must be a string or several"),
        (lambda: Vocabulary.build([["a", "black", "cat"]]).encode("a cat"), 'unit="word"'),
        (lambda: Vocabulary.build("a cat", unit="word").encode(["a cat", "a dog"]), "takes one text"),
    ],
    "batches": [
        (lambda: pad([(1, 2, 3), (4, 5, 6)]), "a tuple is a structure"),
        (lambda: pad([1, 2, 3]), "Put one sequence in a list"),
        (lambda: pad([[[1, 2], 0], [[3], 1]]), r"as a tuple, \(sequence, label\)"),
        (lambda: pad([[1, None]]), "must hold numbers, but hold None"),
        (lambda: pad([[1]], value="<pad>"), "value must be a Python number"),
        (lambda: pad([[1]], levels=(1, 1)), "levels must be a number or have an example's structure"),
        (lambda: pad([GAPS]), "masked array"),
        (lambda: training.bucketed_batches({"ids": [[1], [2]]}, 2), "but is a dict"),
        (lambda: training.bucketed_batches([[1], [2]], 2, seed=KEY), "seed must be an integer"),
        (lambda: training.sliding_windows(GAPS, 2, 1, 4), "series is a masked array"),
    ],
    "files": [
        (lambda: jaxrnn.save("model", GRU), "Cannot save GRU: it is a class or a function"),
        (lambda: jaxrnn.from_torch({"epoch": 3, "model": {}}), r"From a checkpoint.*\['model'\]"),
        (lambda: jaxrnn.from_torch({}, None), "prefix must be"),
        (lambda: jaxrnn.from_keras(dict), "the class dict, not an instance"),
    ],
}


@pytest.mark.parametrize(
    ("mistake", "words"),
    [pytest.param(*case, id=f"{topic} {n}") for topic, cases in MISTAKES.items() for n, case in enumerate(cases)],
)
def test_a_mistake_is_named(mistake, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError), match=words):
        jax.eval_shape(mistake)


def test_a_constructor_that_assigns_weights_is_told_to_declare_them():
    with pytest.raises(AttributeError, match="declare its weights as fields"):
        cell_with(__init__=lambda self: setattr(self, "weight", normal(3)))()


@pytest.mark.parametrize(
    "entry", [entry for entry in catalog.BUILT_IN if entry.name in vars(jaxrnn)], ids=catalog.name_of
)
def test_no_weight_of_a_built_in_layer_is_broadcast(entry):
    xs = entry.inputs(np.random.default_rng(0), 2)
    leaves, structure = jax.tree.flatten(entry.layer)
    for index, leaf in enumerate(leaves):
        if leaf.ndim == 1:
            layer = structure.unflatten([*leaves[:index], leaf[:1], *leaves[index + 1 :]])
            with pytest.raises(ValueError, match=r"their shapes are|one entry for each id"):
                jax.eval_shape(scan, layer, xs)


@pytest.mark.parametrize(
    ("name", "flags"),
    [("mask", [1, 1, 0.5, 0]), ("mask", [0, 0, -np.inf, -np.inf]), ("resets", [1, 1, 2, 2])],
    ids=["weights", "additive", "segment ids"],
)
def test_traced_flags_other_than_0_and_1_turn_their_row_to_nan(name, flags):
    @jax.jit
    def run(flags):
        ys = scan(ECHO, XS[..., 0], **{name: flags})[1]
        return ys, l2_loss(XS, XS, mask=flags), l2_loss(XS[:1], XS[:1], mask=flags[:1])

    ys, whole, first = jax.device_get(run(np.float32([[1, 1, 1, 1], flags])))
    assert_close((ys[0], first), (XS[0, :, 0], 0))
    assert np.isnan(ys[1]).all() and np.isnan(whole)


def test_traced_targets_that_are_no_probabilities_give_nan_unless_they_are_masked():
    loss, targets = jax.jit(cross_entropy), ONE_HOT * MASK[..., None]
    assert np.isnan(loss(ONE_HOT, LOGITS)) and np.isnan(loss(LOGITS, targets))
    assert_close(loss(LOGITS, targets, mask=MASK), loss(LOGITS, IDS, mask=MASK))


def test_traced_settings_out_of_range_give_no_number():
    @jax.jit
    def run(bad):
        losses = cross_entropy(LOGITS, IDS, label_smoothing=bad), cross_entropy(LOGITS, IDS, class_weights=[bad] * 7)
        return losses, generate(Embedding(LOGITS[0, :, :4]), [1], 1, key=KEY, temperature=bad).tokens

    losses, tokens = run(-0.5)
    assert np.isnan(losses).all() and tokens.tolist() == [-1]


def test_extras_reach_a_step_that_declares_them_without_a_star():
    def step(self, state, x, key=None, context=None):
        return state, (context if key is not None else x)

    assert_close(scan(cell_with(__call__=step)(), XS, key=KEY, context=LENGTHS)[1], [[4] * 4, [2] * 4])
    assert_close(scan(Stack((lambda key: 2 * key,), input_rank=1), XS, key=KEY)[1], 2 * XS)  # an input of that name


def test_large_integers_are_right_in_a_loss_and_harmless_in_padding():
    assert jax.jit(lambda: jaxrnn.l1_loss(np.float32([0]), np.int64([2**33])))() == 2.0**33
    assert_close(scan(ECHO, np.int64([7, -(2**63)]), lengths=1)[1], [7, 0])


def test_a_boolean_mask_is_read_as_numpy_reads_it():
    assert_close(scan(ECHO, np.int32([7, 8]), mask=np.uint8([2, 0]).view(bool))[1], [7, 0])


def test_an_id_that_is_fed_back_outgrows_a_prompt_of_bytes():
    successor = as_layer(lambda _, x: x + jnp.ones_like(x), (), input_rank=0)
    assert_close(rollout(successor, np.uint8([254]), 3)[1], [255, 256, 257])


def test_tokens_of_another_tokeniser_are_taken_as_they_are():
    vocabulary = Vocabulary.build([["New York", "is", "big"]], unit="word")
    assert vocabulary.encode(["Old York"]).tolist() == [vocabulary.unknown]
    assert Vocabulary("to be", "word").tokens == ("to", "be")


def test_tensors_of_torch_are_taken_as_lengths_and_its_inputs_and_layers_are_named():
    torch = pytest.importorskip("torch")
    assert_close(scan(ECHO, XS[..., 0], lengths=torch.tensor(LENGTHS))[1], XS[..., 0] * MASK)
    with pytest.raises(TypeError, match="Linear is a layer of Keras or torch"):
        Stack((CELL, torch.nn.Linear(3, 2)))
    with pytest.raises(TypeError, match=r"xs must be a JAX or NumPy array.*Tensor.*np\.asarray"):
        scan(CELL, torch.tensor(XS))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda tree: pickle.loads(pickle.dumps(tree))])
def test_every_layer_and_listed_function_survives_copying_and_pickling(duplicate):
    functions = Stack(FUNCTIONS.values()), Bidirectional(CELL, CELL, jnp.multiply), drawn(jaxrnn.IndRNN.init, 3, 3)
    layers = [entry.layer for entry in catalog.BUILT_IN if entry.name != "tagger"]  # which holds a lambda
    for layer in *layers, *functions, jaxrnn.Residual(jnp.tanh):
        assert_close(duplicate(layer), layer, tolerance=0)
