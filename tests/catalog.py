"""The layers that the conformance suite runs. Every exported layer must be in one of them.

To add a cell, add a line to `BUILT_IN` and register its equations in `oracles`. Sizes are small, odd and
unequal, so that a transposed matrix or a partly filled vector shows.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import support
import user_cells

import jaxrnn
from jaxrnn import GRU, LSTM, Bidirectional, Dropout, Elman, Embedding, Linear, Residual, Stack, WithState

INPUT, HIDDEN, VOCABULARY = 3, 5, 7


def vectors(*features):
    return lambda rng, *leading: rng.standard_normal((*leading, *features)).astype(np.float32)


FEATURES = vectors(INPUT)


def ids(rng, *leading):
    return rng.integers(VOCABULARY, size=leading, dtype=np.int32)


@dataclasses.dataclass(frozen=True)
class Entry:
    """`init(key)` gives the layer's structure, and every weight is then replaced by a random one.

    `inputs` and `context` draw arrays from `(rng, *leading_axes)`. `kernel` says whether the layer must run
    on the kernel, forward and backward. `random` says whether a key changes its results, and `linear`
    whether its recurrence is linear in the state, so that it must run on the parallel back end too.
    """

    name: str
    init: Callable
    inputs: Callable = FEATURES
    context: Callable | None = None
    kernel: bool = True
    random: bool = False
    linear: bool = False

    @functools.cached_property
    def layer(self):
        return support.drawn(self.init)


def sized(init, input_size=INPUT, hidden_size=HIDDEN, **options):
    return lambda key: init(key, input_size, hidden_size, **options)


def tagger(key):
    """Ids in, with every container, a plain function and a merge that do not keep zeros at zero."""
    cells = Elman.init(key, HIDDEN, HIDDEN), Elman.init(key, HIDDEN, HIDDEN)
    both = Bidirectional(*cells, merge=lambda forward, backward: forward * backward + 1)
    ending = Stack((user_cells.cosine, Linear.init(key, HIDDEN, 2)))
    return Stack((Embedding.init(key, VOCABULARY, HIDDEN), Residual(both), ending))


def stack_as_cell(key):
    """`WithState` makes the core call the stack as one cell, where otherwise it runs it layer by layer."""
    return WithState(Stack((Elman.init(key, INPUT, HIDDEN), Dropout(0.5), Residual(GRU.init(key, HIDDEN, HIDDEN)))))


def nested_inputs(rng, *leading):
    return {"features": vectors(INPUT)(rng, *leading), "gain": vectors()(rng, *leading)}


BUILT_IN = [
    Entry("Elman", sized(Elman.init)),
    Entry("LSTM", sized(LSTM.init)),
    Entry("GRU", sized(GRU.init)),
    Entry("GRU-reset-before", sized(GRU.init, reset_after=False, use_bias=False)),
    Entry("Linear", sized(Linear.init)),
    Entry("Embedding", sized(Embedding.init, VOCABULARY), ids),
    Entry("Dropout", lambda key: Dropout(0.5), random=True),
    Entry("Bidirectional", lambda key: Bidirectional(Elman.init(key, INPUT, HIDDEN), Elman.init(key, INPUT, 2))),
    Entry("tagger", tagger, ids),
    Entry("stack-as-cell", stack_as_cell, random=True),
    Entry("PeepholeLSTM", sized(jaxrnn.PeepholeLSTM.init)),
    Entry("ProjectedLSTM", sized(jaxrnn.ProjectedLSTM.init, output_size=2)),
    Entry("LayerNormLSTM", sized(jaxrnn.LayerNormLSTM.init, epsilon=0.01)),
    Entry("SLSTM", sized(jaxrnn.SLSTM.init)),
    Entry("IndRNN", sized(jaxrnn.IndRNN.init, limit=0.5)),
    Entry("MinGRU", sized(jaxrnn.MinGRU.init), linear=True),
    Entry("MinLSTM", sized(jaxrnn.MinLSTM.init), linear=True),
    Entry("LRU", sized(jaxrnn.LRU.init), linear=True),
    Entry("LayerNorm", lambda key: jaxrnn.LayerNorm.init(key, INPUT)),
    Entry("Window", lambda key: jaxrnn.Window(2, INPUT)),
    Entry("Tied", lambda key: jaxrnn.Tied.init(key, VOCABULARY, HIDDEN, Elman.init(key, HIDDEN, HIDDEN)), ids),
    Entry("Frozen", lambda key: jaxrnn.Frozen(support.drawn(Elman.init, INPUT, HIDDEN))),
    Entry("variational-Dropout", lambda key: Dropout(0.5, variational=True), random=True),
    Entry("RecurrentDropout", lambda key: jaxrnn.RecurrentDropout(sized(GRU.init)(key), 0.5), random=True),
    Entry("Zoneout", lambda key: jaxrnn.Zoneout(sized(LSTM.init)(key), jaxrnn.LSTMState(0.2, 0.5)), random=True),
    Entry("WeightDrop", lambda key: jaxrnn.WeightDrop(sized(Elman.init)(key), 0.5), random=True),
]

USERS = [
    Entry("decay", lambda key: user_cells.Decay(np.float32(0)), vectors(), linear=True),
    Entry("column-vectors", sized(user_cells.ColumnVectors.init)),
    Entry("shuffling", sized(user_cells.Shuffling.init)),
    Entry("layer-norm", sized(user_cells.NormalisedLSTM.init)),
    Entry("singular", sized(user_cells.Singular.init)),
    Entry("pytrees", sized(user_cells.Nested.init), nested_inputs),
    Entry("learned-start", sized(user_cells.with_learned_start)),
    Entry("noisy", sized(user_cells.Noisy.init), random=True),
    Entry("conditioned", sized(user_cells.Conditioned.init), context=vectors(HIDDEN)),
    Entry("attending", sized(user_cells.Attending.init), context=vectors(4, HIDDEN), kernel=False),
    Entry("fast-weights", sized(user_cells.FastWeights.init), kernel=False),
    Entry("sorting", sized(user_cells.Sorting.init), kernel=False),
]

ENTRIES = BUILT_IN + USERS
BY_NAME = {entry.name: entry for entry in ENTRIES}


def name_of(entry):
    return entry.name


def exported_layers():
    exported = [getattr(jaxrnn, name) for name in jaxrnn.__all__]
    return {value for value in exported if isinstance(value, type) and issubclass(value, jaxrnn.Cell)} - {jaxrnn.Cell}
