"""Imports from torch and exports to it, judged by torch itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, drawn, normal

import jaxrnn
from jaxrnn import interop

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")

MODULES = {
    "tanh": lambda: nn.RNN(3, 5),
    "relu-deep": lambda: nn.RNN(3, 5, 2, nonlinearity="relu"),
    "gru-deep-both-ways": lambda: nn.GRU(3, 5, 2, bidirectional=True, dropout=0.25),
    "gru-no-bias": lambda: nn.GRU(3, 5, bias=False),
    "lstm": lambda: nn.LSTM(3, 5),
    "lstm-both-ways-no-bias": lambda: nn.LSTM(3, 5, bidirectional=True, bias=False),
    "projected-deep-both-ways": lambda: nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2),
}
CELLS = {
    "relu": lambda: nn.RNNCell(3, 5, nonlinearity="relu"),
    "gru": lambda: nn.GRUCell(3, 5),
    "lstm": lambda: nn.LSTMCell(3, 5),
}


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def arrays(tree):
    return jax.tree.map(lambda tensor: tensor.numpy(), tree)


@pytest.mark.parametrize("name", MODULES)
def test_a_module_matches_from_a_given_state_and_comes_back(name):
    module, xs = MODULES[name]().eval(), normal(4, 2, 3)
    start = jax.tree.map(torch.randn_like, module(torch.tensor(xs))[1])
    expected = arrays(module(torch.tensor(xs), start))

    layer = jaxrnn.from_torch(module)
    state, ys = jaxrnn.scan(layer, xs, state=interop.state_from_torch(layer, start), time_major=True)
    assert_close((ys, arrays(interop.state_to_torch(layer, state))), expected, 1e-5)

    fresh = MODULES[name]().eval()
    fresh.load_state_dict(jaxrnn.to_torch(layer))
    assert_close(arrays(fresh(torch.tensor(xs), start)), expected, 1e-6)


@pytest.mark.parametrize("name", CELLS)
def test_a_cell_matches_and_comes_back(name):
    module, x = CELLS[name](), normal(2, 3)
    start = jax.tree.map(torch.randn_like, module(torch.tensor(x)))
    expected = arrays(module(torch.tensor(x), start))

    layer = jaxrnn.from_torch(module)
    state, _ = jaxrnn.step(layer, x, state=interop.state_from_torch(layer, start, cell=True))
    assert_close(arrays(interop.state_to_torch(layer, state, cell=True)), expected, 1e-5)

    fresh = CELLS[name]()
    fresh.load_state_dict(jaxrnn.to_torch(layer, cell=True))
    assert_close(arrays(fresh(torch.tensor(x), start)), expected, 1e-6)


def test_lengths_are_packed_sequences_in_values_and_gradients():
    module, xs, lengths = nn.GRU(3, 5, bidirectional=True), normal(4, 2, 3), np.array([2, 4], np.int32)
    with torch.enable_grad():
        packed = nn.utils.rnn.pack_padded_sequence(torch.tensor(xs), lengths, enforce_sorted=False)
        expected = module(packed)[0].data.sin().sum()
        expected.backward()

    def loss(layer):
        return jnp.sin(jaxrnn.scan(layer, xs, lengths=lengths, time_major=True)[1]).sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(jaxrnn.from_torch(module))
    assert_close(value, expected.item(), 1e-5)
    assert_close(gradient.backward.state_weight, module.weight_hh_l0_reverse.grad.numpy().T, 1e-5)
    assert_close(gradient.forward.candidate_bias, module.bias_hh_l0.grad.numpy()[10:], 1e-5)


def test_a_prefix_picks_one_layer_of_a_model_or_of_its_state_dict():
    model = nn.ModuleDict({"rnn": nn.LSTM(3, 5, 2), "rnn2": nn.GRU(5, 5), "head": nn.Linear(5, 2)})
    expected = jaxrnn.from_torch(model["rnn"])
    for source in model, model.state_dict(), arrays(dict(model.state_dict())):
        assert_close(jaxrnn.from_torch(source, "rnn."), expected, 0)
        with pytest.raises(ValueError, match=r"prefixes that do: 'rnn\.', 'rnn2\.'"):
            jaxrnn.from_torch(source)
    assert jaxrnn.to_torch(expected, "rnn.").keys() == {name for name in model.state_dict() if name.startswith("rnn.")}


def test_a_modules_dropout_goes_between_its_layers():
    assert jaxrnn.from_torch(nn.GRU(3, 5, 2, dropout=0.25)).layers[1] == jaxrnn.Dropout(0.25)


def test_half_precision_stays_and_no_memory_is_shared():
    module = nn.LSTM(3, 5).bfloat16()
    layer, before = jaxrnn.from_torch(module), module.weight_ih_l0.clone()
    module.weight_ih_l0.zero_()
    assert {leaf.dtype.name for leaf in jax.tree.leaves(layer)} == {"bfloat16"}
    assert torch.equal(jaxrnn.to_torch(layer)["weight_ih_l0"], before)


def test_a_subclass_is_taken_unless_it_has_its_own_forward():
    class Named(nn.GRU):
        pass

    class Doubled(nn.GRU):
        def forward(self, xs):
            return super().forward(2 * xs)

    assert isinstance(jaxrnn.from_torch(Named(3, 5)), jaxrnn.GRU)
    with pytest.raises(ValueError, match=r"Doubled .* forward"):
        jaxrnn.from_torch(Doubled(3, 5))


def test_what_a_module_cannot_give_is_refused_by_name():
    with pytest.raises(ValueError, match="weight_hh_l0"):
        jaxrnn.from_torch(nn.utils.parametrizations.weight_norm(nn.LSTM(3, 5), "weight_hh_l0"))
    with pytest.raises(ValueError, match="nonlinearity='relu' contradicts"):
        jaxrnn.from_torch(nn.RNN(3, 5), nonlinearity="relu")


def test_export_sees_through_what_only_affects_training_and_fills_in_missing_biases():
    first, second = drawn(jaxrnn.GRU.init, 3, 5, use_bias=False), drawn(jaxrnn.GRU.init, 5, 5)
    held = second.replace(state_weight=jaxrnn.Frozen(second.state_weight))
    wrapped = jaxrnn.Stack((jaxrnn.RecurrentDropout(jaxrnn.Frozen(first), 0.5), jaxrnn.Dropout(0.5), held))
    module, xs = nn.GRU(3, 5, 2), normal(4, 3)
    module.load_state_dict(jaxrnn.to_torch(wrapped))
    assert_close(module(torch.tensor(xs))[0].numpy(), jaxrnn.scan(jaxrnn.Stack((first, second)), xs)[1], 1e-5)


def gru(*sizes, **options):
    return drawn(jaxrnn.GRU.init, *sizes or (5, 5), **options)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: gru(reset_after=False), "reset_after=False"),
        (lambda: drawn(jaxrnn.Elman.init, 3, 5, activation=jax.nn.gelu), "activation=gelu"),
        (lambda: drawn(jaxrnn.PeepholeLSTM.init, 3, 5), "no PeepholeLSTM"),
        (lambda: jaxrnn.Zoneout(gru(), 0.1), "no Zoneout"),
        (lambda: jaxrnn.Stack((gru(), drawn(jaxrnn.Linear.init, 5, 2))), "no Linear"),
        (lambda: jaxrnn.Bidirectional(gru(), gru(), "sum"), "merge='sum'"),
        (lambda: jaxrnn.Bidirectional(gru(), jaxrnn.Stack((gru(), gru()))), "each direction"),
        (lambda: jaxrnn.Stack((gru(), gru(5, 4))), "one size"),
        (lambda: jaxrnn.Stack((gru(), drawn(jaxrnn.LSTM.init, 5, 5))), "one kind"),
        (lambda: jaxrnn.Stack((gru(), jaxrnn.Bidirectional(gru(), gru()))), "number of directions"),
        (lambda: jaxrnn.Dropout(0.5), "no recurrent cell"),
    ],
)
def test_what_torch_cannot_hold_is_refused_by_name(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxrnn.to_torch(make())
