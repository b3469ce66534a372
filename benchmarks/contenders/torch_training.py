"""A training step in torch, on packed and on padded batches. Sorting and packing the ids is not timed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from benchmarks import problems
from benchmarks.contenders import torch_cells
from benchmarks.problems import Batch, Training

IGNORED = -100  # the label that `cross_entropy` leaves out


class Network(torch.nn.Module):
    """The embedding and the head. A subclass lays out a batch, and runs the cells between them."""

    def __init__(self, problem: Training, device: str, groups: list[list[list[problems.Arrays]]]) -> None:
        super().__init__()
        self.device, dtype = device, getattr(torch, problem.dtype)
        self.table, self.head, self.head_bias = (
            torch.nn.Parameter(torch.tensor(problem.weights[name], dtype=dtype, device=device))
            for name in ("table", "head", "head_bias")
        )
        self.cells = torch.nn.ModuleList(torch_cells.fused(problem.cell, group, device, dtype) for group in groups)

    def arrange(self, batch: Batch) -> tuple[Any, ...]:
        return self.ids(batch.ids), self.ids(batch.labels)

    def ids(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.long, device=self.device)

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(torch.addmm(self.head_bias, features.flatten(0, -2), self.head), labels.ravel())


class Full(Network):
    """Rows of one length, in one fused layer."""

    def __init__(self, problem: Training, device: str) -> None:
        super().__init__(problem, device, [problem.weights["layers"]])
        self.carried = problem.directions == 1
        self.state: Any = None

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        features, state = self.cells[0](functional.embedding(ids, self.table), self.state)
        if self.carried:
            self.state = tuple(part.detach() for part in state) if isinstance(state, tuple) else state.detach()
        return self.loss(features, labels)


class Packed(Network):
    """No work on padding, in the embedding and the head either."""

    def __init__(self, problem: Training, device: str) -> None:
        super().__init__(problem, device, [problem.weights["layers"]])

    def arrange(self, batch: Batch) -> tuple[Any, ...]:
        order = np.argsort(-np.asarray(batch.lengths))
        lengths = np.asarray(batch.lengths)[order].tolist()
        return tuple(pack_padded_sequence(self.ids(array[:, order]), lengths) for array in batch[:2])

    def forward(self, ids: PackedSequence, labels: PackedSequence) -> Tensor:
        features = self.cells[0](ids._replace(data=functional.embedding(ids.data, self.table)))[0]
        return self.loss(features.data, labels.data)


class Padded(Network):
    """A fused layer for each direction, with each row flipped within its length.

    `bidirectional=True` on a padded batch would read the padding, and so compute something else.
    """

    def __init__(self, problem: Training, device: str) -> None:
        super().__init__(problem, device, [[[one]] for layer in problem.weights["layers"] for one in layer])

    def arrange(self, batch: Batch) -> tuple[Any, ...]:
        (steps, rows), lengths = batch.ids.shape, np.asarray(batch.lengths)
        times = np.arange(steps)[:, None]
        flipped = np.where(times < lengths, lengths - 1 - times, times) * rows + np.arange(rows)
        return tuple(map(self.ids, (batch.ids, np.where(times < lengths, batch.labels, IGNORED), flipped.ravel())))

    def forward(self, ids: Tensor, labels: Tensor, flipped: Tensor) -> Tensor:
        def flip(xs: Tensor) -> Tensor:
            return xs.flatten(0, 1).index_select(0, flipped).view_as(xs)

        features, cells = functional.embedding(ids, self.table), list(self.cells)
        for forward, backward in zip(cells[::2], cells[1::2], strict=True):
            features = torch.cat([forward(features)[0], flip(backward(flip(features))[0])], -1)
        return self.loss(features, labels)


def variants(problem: Training, device: str) -> Iterator[tuple[str, Callable[[], Any], Callable[[Any], Any]]]:
    """The name, `call` and `read` of each entry."""
    for kind in (Packed, Padded) if problem.ragged else (Full,):
        yield kind.__name__.lower(), *_trainer(problem, kind(problem, device))


def _trainer(problem: Training, network: Network) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    parameters = torch_cells.trained(network)
    optimiser = torch.optim.AdamW(parameters, problems.LEARNING_RATE, weight_decay=problems.WEIGHT_DECAY, fused=True)
    batches = [network.arrange(batch) for batch in problem.batches]

    def call() -> list[Tensor]:
        losses = []
        for batch in batches:
            optimiser.zero_grad()
            loss = network(*batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, problems.CLIP_NORM, foreach=True)
            optimiser.step()
            losses.append(loss.detach())
        return losses

    def read(losses: list[Tensor]) -> Any:
        moments = [optimiser.state[parameter]["exp_avg"] for parameter in parameters]
        weights: dict[str, Any] = dict(
            zip(("table", "head", "head_bias"), map(torch_cells.to_numpy, moments), strict=False)
        )
        size = len(problem.weights["layers"][0][0])
        cells = (
            torch_cells.from_torch_order(problem.cell, moments[k : k + size]) for k in range(3, len(moments), size)
        )
        weights["layers"] = [[next(cells) for _ in layer] for layer in problem.weights["layers"]]
        return {"losses": torch_cells.to_numpy(torch.stack(losses)), "weights": weights}

    return call, read
