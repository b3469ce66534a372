"""The recipes again in torch, starting from the same weights. Each module maps a batch to its loss."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

import jaxrnn
from benchmarks.recipes.tasks import Recipe


def _tensor(array: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(array))


def _embedding(layer: Any) -> nn.Embedding:
    return nn.Embedding.from_pretrained(_tensor(layer.table), freeze=False)


def _linear(layer: Any) -> nn.Linear:
    twin = nn.Linear(*layer.weight.shape)
    twin.load_state_dict({"weight": _tensor(layer.weight.T), "bias": _tensor(layer.bias)})
    return twin


def _loaded(twin: nn.RNNBase, layer: jaxrnn.Cell) -> nn.RNNBase:
    twin.load_state_dict(jaxrnn.to_torch(layer))
    return twin


class Tagger(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        features, dropout, recurrent, output = model.layers
        self.embeddings = nn.ModuleList(map(_embedding, features.embeddings))
        self.dropout, self.output = nn.Dropout(dropout.rate), _linear(output)
        size = sum(embedding.embedding_dim for embedding in self.embeddings)
        self.lstm = _loaded(nn.LSTM(size, self.output.in_features // 2, bidirectional=True), recurrent)

    def forward(self, batch: Any) -> torch.Tensor:
        """Packs first, so that no layer works on padding. A padded batch would be wrong backwards."""
        (words, tags), (lengths, _) = batch
        packed = rnn.pack_padded_sequence(torch.cat([words, tags[..., None]], -1), lengths, True, enforce_sorted=False)
        *ids, tags = packed.data.unbind(-1)
        xs = self.dropout(torch.cat([embed(i) for embed, i in zip(self.embeddings, ids, strict=True)], -1))
        ys, _ = self.lstm(rnn.PackedSequence(xs, packed.batch_sizes))
        return functional.cross_entropy(self.output(ys.data), tags.long(), label_smoothing=0.1)


class Forecaster(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        gru, output = model.layers
        self.gru, self.output = _loaded(nn.GRU(len(gru.input_weight), len(gru.state_weight)), gru), _linear(output)

    def forward(self, batch: Any) -> torch.Tensor:
        """Spared the search for missing values, which this recipe's data does not have."""
        past, future = (part.transpose(1, 2).flatten(0, 1) for part in batch)
        changes = (past - past[:, -1:]).unflatten(1, (-1, self.gru.input_size // 2)).transpose(0, 1)
        _, h = self.gru(torch.cat([changes, torch.zeros_like(changes)], -1))
        return functional.l1_loss(past[:, -1:] + self.output(h[0]), future)


class LanguageModel(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        embedding, recurrent, dropout, output = model.layers
        self.embedding, self.dropout, self.output = _embedding(embedding), nn.Dropout(dropout.rate), _linear(output)
        sizes = self.embedding.embedding_dim, self.output.in_features
        self.gru, self.state = _loaded(nn.GRU(*sizes, num_layers=2, dropout=dropout.rate), recurrent), None

    def forward(self, batch: Any) -> torch.Tensor:
        inputs, targets, lengths = batch
        ys, state = self.gru(self.embedding(inputs.T), self.state)
        real = torch.arange(len(ys))[:, None] < lengths
        self.state = state.detach() if real.all() else None
        return functional.cross_entropy(
            self.output(self.dropout(ys)).flatten(0, 1), targets.T.long().where(real, -100).flatten()
        )


def as_tensors(batch: Any) -> Any:
    return jax.tree.map(torch.from_numpy, batch)


def train(twin: nn.Module, recipe: Recipe, batches: Iterable[Any]) -> None:
    """The examples' optimiser, with torch's fused AdamW."""

    def share(step: int) -> float:
        rise = recipe.updates // 10
        falling = (1 + math.cos(math.pi * (step - rise) / (recipe.updates - rise))) / 2
        return 0.04 + 0.96 * step / rise if step < rise else falling

    optimizer = torch.optim.AdamW(twin.parameters(), recipe.rate, weight_decay=recipe.weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
    twin.train()
    for batch in batches:
        optimizer.zero_grad()
        twin(as_tensors(batch)).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        optimizer.step()
        schedule.step()


class Writer:
    """Samples from Embedding, LSTM, Linear at batch 1, through `LSTMCell`, which suits single steps."""

    def __init__(self, model: Any) -> None:
        embedding, lstm, output = model.layers
        self.embedding, self.output = _embedding(embedding), _linear(output)
        self.cell = nn.LSTMCell(self.embedding.embedding_dim, self.output.in_features)
        self.cell.load_state_dict(jaxrnn.to_torch(lstm, cell=True))

    @torch.inference_mode()
    def __call__(self, first: int, steps: int, greedy: bool = False) -> list[int]:
        token, state, tokens = torch.tensor([first]), None, []
        for _ in range(steps):
            state = self.cell(self.embedding(token), state)
            logits = self.output(state[0])
            token = logits.argmax(-1) if greedy else torch.multinomial(logits.softmax(-1), 1)[0]
            tokens.append(token)
        return torch.cat(tokens).tolist()
