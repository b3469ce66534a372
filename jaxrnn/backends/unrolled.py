"""A loop that takes several steps in each turn.

On a GPU, each turn of a compiled loop launches a kernel for its counter and one for each array that it stores. When
several steps share those, little is left for a step but its matmul and one fused kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn.backends import scan
from jaxrnn.plan import direct
from jaxrnn.plan.loop import Loop, Operands, Results

# Every unrolled step is compiled anew, so a turn has limits.
MOST_STEPS, MOST_EQUATIONS, FEWEST_TURNS = 8, 1000, 8


def steps_in_a_turn(loop: Loop) -> int:
    if not isinstance(loop.steps, int):  # a symbolic length, as in an export
        return 1
    if any(equation.primitive.name in ("scan", "while") for equation in loop.equations):
        return 1
    return max(1, min(MOST_STEPS, loop.steps // FEWEST_TURNS, MOST_EQUATIONS // max(1, len(loop.equations))))


def run(loop: Loop, operands: Operands) -> Results:
    """The results of a loop that has no totals."""
    size = steps_in_a_turn(loop)
    in_turns = functools.partial(_scan, steps=loop.steps, size=size) if size > 1 else jax.lax.scan
    return direct.run(loop, operands, guard=scan.notices_padding(loop.equations), scan=in_turns)


def _scan(step: Callable[..., Any], state: Any, items: Any, *, reverse: bool, steps: int, size: int) -> Any:
    """`lax.scan(..., unroll=size)`, which would copy every input and output if `size` did not divide `steps`."""
    turns, odd = divmod(steps, size)

    def take(state: Any, done: Any, count: int, unroll: bool) -> tuple[Any, Any, Any]:
        first = steps - done - count if reverse else done
        part = jax.tree.map(
            lambda a: jax.lax.dynamic_slice_in_dim(a, first, count, allow_negative_indices=False), items
        )
        return first, *jax.lax.scan(step, state, part, reverse=reverse, unroll=unroll)

    def with_room(outputs: jax.Array) -> jax.Array:
        room = jnp.zeros_like(outputs, shape=(steps - odd, *outputs.shape[1:]))
        return jnp.concatenate([room, outputs] if reverse else [outputs, room])

    def turn(index: jax.Array, carry: Any) -> Any:
        first, state, outputs = take(carry[0], odd + index * size, size, True)
        store = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0, allow_negative_indices=False)
        return state, jax.tree.map(lambda whole, part: store(whole, part, first), carry[1], outputs)

    _, state, outputs = take(state, 0, odd, False)
    return jax.lax.fori_loop(0, turns, turn, (state, jax.tree.map(with_room, outputs)))
