"""Running a model layer by layer, each over the whole sequence."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from jaxrnn.cell import Cell, PyTree, has_state
from jaxrnn.core import blocks
from jaxrnn.core.course import Course
from jaxrnn.layers.bidirectional import Bidirectional
from jaxrnn.layers.frozen import Frozen, thawed
from jaxrnn.layers.functions import as_layer
from jaxrnn.layers.stack import Stack
from jaxrnn.layers.wrappers import Residual, add_skip

# Runs a layer that has no parts to walk: (path, layer, state, xs, course, last) -> (state, ys).
Leaf = Callable[[str, Cell, PyTree, PyTree, Course, bool], tuple[PyTree, PyTree]]


LONGEST_BLOCK = 8192  # steps; on sequences of several blocks, what passes between layers is not kept whole


def is_plain(layer: Cell, container: type[Cell]) -> bool:
    """Whether `layer` is such a container. A subclass with a step of its own is a cell like any other."""
    return type(layer).__call__ is container.__call__


def has_two_directions(layer: Cell) -> bool:
    nodes = jax.tree.leaves(thawed(layer), is_leaf=lambda node: isinstance(node, Bidirectional))
    return any(isinstance(node, Bidirectional) for node in nodes)


@dataclasses.dataclass(frozen=True)
class Walk:
    """With `last`, a walk returns one step: that which `encode` describes."""

    leaf: Leaf
    checkpoint: bool | int = False

    def __call__(self, path: str, layer: Cell, state: PyTree, xs: PyTree, course: Course, last: bool) -> Any:
        size = self._block_size(layer, course.steps)
        if size is None:
            return self._whole(path, layer, state, xs, course, last)
        run = functools.partial(Walk(self.leaf)._whole, path, layer, last=last)
        return blocks.in_blocks(jax.checkpoint(run) if self.checkpoint else run, state, xs, course, size, last)

    def _block_size(self, layer: Cell, steps: int) -> int | None:
        if not isinstance(steps, int):  # a symbolic length, as in an export
            return None
        if self.checkpoint:
            size = math.isqrt(steps) + 1 if self.checkpoint is True else self.checkpoint
        else:
            size = LONGEST_BLOCK if is_plain(layer, Stack) and steps > 2 * LONGEST_BLOCK else steps
        return size if size < steps and has_state(layer) and not has_two_directions(layer) else None

    def _whole(self, path: str, layer: Any, state: PyTree, xs: PyTree, course: Course, last: bool) -> Any:
        if is_plain(layer, Frozen):
            return self(f"{path}.value", layer.layer, state, xs, course, last)
        if is_plain(layer, Stack):
            return self._stack(path, layer, state, xs, course, last)
        if last and not has_state(layer):
            raise ValueError(f"encode needs a recurrent layer in each direction, but {path} has no state. Use scan.")
        if is_plain(layer, Bidirectional):
            return self._both_ways(path, layer, state, xs, course, last)
        if is_plain(layer, Residual) and not last:
            state, ys = self(f"{path}.layer", layer.layer, state, xs, course, last)
            return state, self._join(f"{path} (skip)", add_skip, xs, ys, course)
        if last and has_two_directions(layer):
            raise ValueError(
                f"encode has no meaning for {path}, whose two directions end at different steps and so on different "
                "inputs. Make the last recurrent layer a plain Bidirectional, or pool the outputs of scan."
            )
        return self.leaf(path, layer, state, xs, course, last)

    def _stack(self, path: str, stack: Any, state: PyTree, xs: PyTree, course: Course, last: bool) -> Any:
        ending = None
        if last:
            ending = max((index for index, layer in enumerate(stack.layers) if has_state(layer)), default=None)
            if ending is None:
                raise ValueError(f"encode needs a recurrent layer, but no layer of {path} has a state. Use scan.")
        states = []
        for index, (layer, start) in enumerate(zip(stack.layers, state, strict=True)):
            final, xs = self(f"{path}.layers[{index}]", layer, start, xs, course.child(index), index == ending)
            states.append(final)
            if index == ending:
                course = course.single_step()
        return tuple(states), xs

    def _both_ways(self, path: str, pair: Any, state: PyTree, xs: PyTree, course: Course, last: bool) -> Any:
        forward, ahead = self(f"{path}.forward", pair.forward, state[0], xs, course.child(0), last)
        backward, behind = self(f"{path}.backward", pair.backward, state[1], xs, course.child(1).turned(), last)
        course = course.single_step() if last else course
        merge = pair.replace(forward=Cell(), backward=Cell()).merged
        return (forward, backward), self._join(f"{path} (merge)", merge, ahead, behind, course, callable(pair.merge))

    def _join(
        self, path: str, join: Callable[..., PyTree], a: PyTree, b: PyTree, course: Course, masked: bool = True
    ) -> PyTree:
        """Applies `join` at each step. One that takes zeros to zeros need not be `masked` if both parts are."""
        layer = as_layer(_apply_to_pair, join)
        return self.leaf(path, layer, (), (a, b), course if masked else course.replace(live=None), False)[1]


def _apply_to_pair(join: Callable[..., PyTree], pair: tuple[PyTree, PyTree]) -> PyTree:
    return join(*pair)
