"""Which steps of a batch are read, in which direction, and where the state starts again."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrnn.cell import KEYS, PyTree, static


class Keys(struct.PyTreeNode):
    """The source of every random draw, as raw key data, so that it is an operand like any other."""

    rows: jax.Array  # [batch, 2, ...]: each row's key for its steps, and its key for the whole sequence
    times: jax.Array  # [batch, time]
    shared: jax.Array  # the key for all rows
    path: jax.Array  # the layer's index in each container around it
    impl: Any = static()

    @classmethod
    def split(cls, key: jax.Array, batch: int, steps: int) -> Keys:
        key, shared = jax.random.split(key)
        rows = jax.random.key_data(jax.random.split(key, (batch, 2)))
        times = jax.lax.broadcasted_iota(jnp.uint32, (batch, steps), 1)
        return cls(rows, times, jax.random.key_data(shared), jnp.zeros(0, jnp.uint32), jax.random.key_impl(key))

    def extras(self, row: jax.Array, time: jax.Array) -> dict[str, jax.Array]:
        """The keys of one step: those that containers would hand down if they were called as cells."""
        keys = {
            name: jax.random.wrap_key_data(data, impl=self.impl)
            for name, data in zip(KEYS, (*row, self.shared), strict=True)
        }
        keys["key"] = jax.random.fold_in(keys["key"], time)
        for index in self.path:
            keys = {name: jax.random.fold_in(key, index) for name, key in keys.items()}
        return keys


class Course(struct.PyTreeNode):
    """All that a layer is run with, apart from its inputs and state. Arrays lead with [batch, time]."""

    live: jax.Array | None
    resets: tuple[jax.Array, jax.Array] | None  # where a piece begins, and where one ends before a reset
    context: PyTree
    keys: Keys | None
    batch: int = static()
    steps: int = static()
    has_gaps: bool = static(default=False)  # whether a reset may fall on a step that is not live
    reverse: bool = static(default=False)
    time_major: bool = static(default=False)

    def child(self, index: int) -> Course:
        """The course of a container's `index`th layer."""
        if self.keys is None:
            return self
        return self.replace(keys=self.keys.replace(path=jnp.append(self.keys.path, jnp.uint32(index))))

    def turned(self) -> Course:
        return self.replace(reverse=not self.reverse)

    def timed(self) -> Any:
        """The arrays that have a time axis."""
        return self.live, self.resets, self.keys and self.keys.times

    def with_timed(self, timed: Any, steps: int) -> Course:
        live, resets, times = timed
        return self.replace(live=live, resets=resets, keys=self.keys and self.keys.replace(times=times), steps=steps)

    def single_step(self) -> Course:
        """The course of the one vector that `encode` makes of each row."""
        return self.with_timed((None, None, jnp.zeros((self.batch, 1), jnp.uint32)), 1)

    def restarts(self) -> tuple[jax.Array | None, jax.Array | None]:
        """The live steps that are read from the initial state, and the rows that end in it."""
        if self.resets is None or self.steps == 0:
            return None, None
        flags = self.resets[self.reverse]
        if self.live is None or not self.has_gaps:
            return flags, None
        order = slice(None, None, -1 if self.reverse else 1)
        passed = jnp.cumsum(flags[:, order].astype(jnp.int32), axis=1)
        applied = jax.lax.cummax(jnp.where(self.live[:, order], passed, 0), axis=1)
        earlier = jnp.concatenate([jnp.zeros_like(applied[:, :1]), applied[:, :-1]], axis=1)
        return (applied > earlier)[:, order], passed[:, -1] > applied[:, -1]
