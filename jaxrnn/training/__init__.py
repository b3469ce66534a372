"""From raw sequences to a trained model: batches, the compiled step, and `fit`."""

from jaxrnn.training.batches import Batches, bucketed_batches, sliding_windows, stream_windows
from jaxrnn.training.fitting import Fitted, fit
from jaxrnn.training.padding import pad
from jaxrnn.training.step import Loss, TrainState, evaluate, make_step

__all__ = [
    "Batches",
    "Fitted",
    "Loss",
    "TrainState",
    "bucketed_batches",
    "evaluate",
    "fit",
    "make_step",
    "pad",
    "sliding_windows",
    "stream_windows",
]
