"""Values and gradients equal those of torch's RNN, GRU and LSTM: deep, bidirectional, packed, with random biases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal

import jaxrnn

torch = pytest.importorskip("torch")

INPUT, HIDDEN, DEPTH, STEPS = 3, 5, 2, 6
LENGTHS = np.int32([4, 6, 1])


def converted(kind, weights, suffixes):
    """The stack for torch's named weights, by hand, so that gradients flow back to them."""

    def cell(name):
        matrices = weights[f"weight_ih_{name}"].T, weights[f"weight_hh_{name}"].T
        first, second = weights[f"bias_ih_{name}"], weights[f"bias_hh_{name}"]
        if kind == "GRU":
            return jaxrnn.GRU(*matrices, first + second.at[2 * HIDDEN :].set(0), second[2 * HIDDEN :])
        return (jaxrnn.LSTM if kind == "LSTM" else jaxrnn.Elman)(*matrices, first + second)

    levels = [[cell(f"l{level}{suffix}") for suffix in suffixes] for level in range(DEPTH)]
    return jaxrnn.Stack([jaxrnn.Bidirectional(*cells) if len(cells) == 2 else cells[0] for cells in levels])


def by_torch(module, xs, starts, lengths):
    xs, *starts = (torch.tensor(array, requires_grad=True) for array in (xs, *starts))
    start = starts if len(starts) == 2 else starts[0]
    if lengths is None:
        ys, finals = module(xs, start)
    else:
        packed, finals = module(
            torch.nn.utils.rnn.pack_padded_sequence(xs, lengths.tolist(), enforce_sorted=False), start
        )
        ys, _ = torch.nn.utils.rnn.pad_packed_sequence(packed, total_length=STEPS)
    finals = finals if len(starts) == 2 else (finals,)
    sum(result.sin().sum() for result in (ys, *finals)).backward()
    gradients = (
        {name: weight.grad for name, weight in module.named_parameters()},
        xs.grad,
        tuple(s.grad for s in starts),
    )
    return jax.tree.map(lambda tensor: tensor.detach().numpy(), (gradients, (tuple(finals), ys)))


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize(
    ("suffixes", "lengths", "backend"),
    [(("",), None, "kernel"), *((("", "_reverse"), LENGTHS, backend) for backend in ("reference", "scan", "kernel"))],
    ids=["plain-kernel", "packed-reference", "packed-scan", "packed-kernel"],
)
def test_values_and_gradients(kind, suffixes, lengths, backend):
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(INPUT, HIDDEN, DEPTH, bidirectional=len(suffixes) == 2)
    parts = 2 if kind == "LSTM" else 1
    xs, starts = normal(STEPS, len(LENGTHS), INPUT), tuple(normal(parts, DEPTH * len(suffixes), len(LENGTHS), HIDDEN))

    def loss(weights, xs, starts):
        model = converted(kind, weights, suffixes)
        leaves = [start[index] for index in range(len(starts[0])) for start in starts]
        state = jax.tree.structure(model.initial_state()).unflatten(leaves)
        state, ys = jaxrnn.scan(model, xs, state=state, lengths=lengths, time_major=True, backend=backend)
        finals = tuple(jnp.stack(jax.tree.leaves(state)[part::parts]) for part in range(parts))
        return sum(jnp.sin(result).sum() for result in (ys, *finals)), (finals, ys)

    weights = {name: weight.detach().numpy() for name, weight in module.named_parameters()}
    actual = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(weights, xs, starts)
    assert_close(actual, by_torch(module, xs, starts, lengths))
