"""Wrappers that regularise the recurrence of any cell."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jaxrnn.cell import Cell, PyTree, call, child_extras, nested, static
from jaxrnn.layers.dropout import check_rate, dropped, keys_like
from jaxrnn.layers.wrappers import Wrapper
from jaxrnn.plan import equations as eq

MATMULS = {"dot_general", "conv_general_dilated"}
GATING_OR_JOINING = {"mul", "concatenate"}


class _Regulariser(Wrapper):
    cell: Cell = nested()
    rate: Any = static()

    def __post_init__(self) -> None:
        for rate in self._rates():
            check_rate(type(self).__name__, rate)

    def _rates(self) -> list[Any]:
        return [self.rate]

    @property
    def inner(self) -> Cell:
        return self.cell

    def _split(self, key: jax.Array | None, extras: dict[str, Any]) -> tuple[jax.Array | None, Callable[..., Any]]:
        """The wrapper's own key, and the cell's step with draws that are independent of it."""
        inner_extras = child_extras(extras, 1)
        own_key = None if key is None else jax.random.fold_in(key, 0)
        return own_key, lambda state, x, cell=self.cell: call(cell, state, x, **inner_extras)

    def _check_state(self, state: PyTree) -> None:
        if not any(map(eq.is_inexact, map(jax.typeof, jax.tree.leaves(state)))):
            raise ValueError(
                f"{type(self).__name__} acts on a floating-point state, but {type(self.cell).__name__} has none. "
                "Wrap a recurrent cell, or use Dropout."
            )


class RecurrentDropout(_Regulariser):
    """Drops the state where the cell's weights read it, with one mask for all steps of a row.

        h W  becomes  (m * h / (1 - rate)) W

    From Gal and Ghahramani (2016), "A theoretically grounded application of dropout in recurrent neural
    networks". What the cell carries past its weights, such as an LSTM's c or a GRU's z * h, is left whole:
    scaling that at every step would make it explode. It is active only when `scan` is given a `key`.

    >>> cell = jaxrnn.RecurrentDropout(jaxrnn.GRU.init(jax.random.key(0), 3, 8), 0.25)
    >>> jaxrnn.scan(cell, jnp.ones((2, 5, 3)), key=jax.random.key(1))[1].shape
    (2, 5, 8)
    """

    def __call__(self, state: PyTree, x: PyTree, *, sequence_key: jax.Array | None, **extras: Any) -> Any:
        self._check_state(state)
        key, step = self._split(sequence_key, extras | {"sequence_key": sequence_key})
        if key is None or self.rate == 0:
            return step(state, x)
        traced, values = _traced(step, state, x)
        old = jax.tree.leaves(traced.arguments[0])
        pairs = zip(old, keys_like(old, key), strict=True)
        copies = {var: dropped(values[var], key, self.rate) for var, key in pairs if eq.is_inexact(var)}
        was_read = _evaluate_with_copies(traced, values, copies)
        new_state, y = traced.results
        if not was_read and copies.keys().isdisjoint(eq.variables(jax.tree.leaves(y))):
            raise ValueError(
                f"RecurrentDropout drops the state where a matmul reads it, but none in {type(self.cell).__name__} "
                "does. Use Zoneout, or Dropout(rate, variational=True) before or after the cell."
            )
        return _read(values, new_state), _read(values | copies, y)


def _evaluate_with_copies(traced: eq.Traced, values: dict[Var, Any], copies: dict[Var, Any]) -> bool:
    """Fills in `values`, giving matmuls the `copies` of the state, and says whether any took one.

    What is computed from the state alone has a copy too, as has its product or concatenation with anything.
    Any other mixing with news, which is what comes from the input or a matmul, is the state's update and has none.
    """
    news, was_read = set(jax.tree.leaves(traced.arguments[1])), False
    for equation in traced.equations:
        name, operands, outputs = equation.primitive.name, eq.variables(equation.invars), equation.outvars
        copied = {var: copies[var] for var in operands if var in copies}
        if name in MATMULS:
            was_read |= bool(copied)
            values.update(zip(outputs, eq.evaluate([equation], values | copied, outputs), strict=True))
        else:
            is_update = name not in GATING_OR_JOINING and not news.isdisjoint(operands.keys() - copied.keys())
            if copied and not is_update and not equation.effects:
                copies.update(zip(outputs, eq.evaluate([equation], values | copied, outputs), strict=True))
            values.update(zip(outputs, eq.evaluate([equation], values, outputs), strict=True))
        if name in MATMULS or not news.isdisjoint(operands):
            news.update(outputs)
    return was_read


class Zoneout(_Regulariser):
    """Holds each entry of the state with probability `rate`, drawn anew for each row and step.

        s' = d * s + (1 - d) * cell(s, x),  with d = 1 at that rate, or d = rate when there is no key

    From Krueger et al. (2017), "Zoneout: regularizing RNNs by randomly preserving hidden activations". `rate`
    may have the structure of the state, as in `LSTMState(h=0.05, c=0.5)`. An output that is a part of the
    state, as most cells' is, is zoned out with it.

    >>> cell = jaxrnn.Zoneout(jaxrnn.LSTM.init(jax.random.key(0), 3, 8), jaxrnn.LSTMState(h=0.05, c=0.5))
    >>> state, ys = jaxrnn.scan(cell, jnp.ones((2, 5, 3)), key=jax.random.key(1))
    >>> bool((ys[:, -1] == state.h).all())
    True
    """

    def _rates(self) -> list[Any]:
        is_tree = isinstance(self.rate, tuple | dict | list) and jax.tree.leaves(self.rate)
        return jax.tree.leaves(self.rate) if is_tree else [self.rate]

    def __call__(self, state: PyTree, x: PyTree, *, key: jax.Array | None, **extras: Any) -> Any:
        self._check_state(state)
        try:
            rates = jax.tree.leaves(jax.tree.broadcast(self.rate, state))
        except ValueError:
            raise ValueError(
                f"Zoneout's rate must be one number or have the structure of the state, {jax.tree.structure(state)}, "
                f"but is {self.rate!r}."
            ) from None
        key, step = self._split(key, extras | {"key": key})
        traced, values = _traced(step, state, x)
        atoms, (new_state, y) = jax.tree.leaves(traced.results), traced.results
        results = dict(zip(map(id, atoms), eq.evaluate(traced.equations, values, atoms), strict=True))
        before, after = jax.tree.leaves(state), jax.tree.leaves(new_state)
        if [*map(jnp.shape, before)] != [atom.aval.shape for atom in after]:
            return step(state, x)  # the core says what is wrong with such a cell
        keys = [None] * len(before) if key is None else keys_like(before, key)
        zoned = list(map(_zoned, before, (results[id(atom)] for atom in after), rates, keys))
        zoned_by_atom, makers = dict(zip(map(id, after), zoned, strict=True)), eq.written_by(traced.equations)

        def output(atom: eq.Atom) -> jax.Array:
            maker = makers.get(atom) if isinstance(atom, Var) else None
            is_cast = maker is not None and maker.primitive.name == "convert_element_type"
            for source in atom, *(maker.invars if maker and is_cast else ()):
                if id(source) in zoned_by_atom:
                    return zoned_by_atom[id(source)].astype(atom.aval.dtype)
            return results[id(atom)]

        return jax.tree.unflatten(jax.tree.structure(new_state), zoned), jax.tree.map(output, y)


def _zoned(old: jax.Array, new: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    if rate == 0 or not eq.is_inexact(jax.typeof(new)):
        return new
    with jax.numpy_dtype_promotion("standard"):
        if key is None:
            return float(rate) * old + (1 - float(rate)) * new
        return jnp.where(jax.random.bernoulli(key, float(rate), new.shape), old, new)


class WeightDrop(_Regulariser):
    """Drops entries of the recurrent weights, with one mask for all rows and steps of a call.

        W  becomes  m * W / (1 - rate)

    From Merity et al. (2017), "Regularizing and optimizing LSTM language models". `fields` names the weights,
    wherever they lie in `cell`. It is active only when `scan` is given a `key`.

    >>> cell = jaxrnn.WeightDrop(jaxrnn.LSTM.init(jax.random.key(0), 3, 8), 0.5)
    >>> ys = jaxrnn.scan(cell, jnp.ones((2, 5, 3)), key=jax.random.key(1))[1]
    >>> bool(jnp.allclose(ys[0], ys[1], atol=1e-6))
    True
    """

    fields: tuple[str, ...] = static(default=("state_weight",))

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "fields", (self.fields,) if isinstance(self.fields, str) else tuple(self.fields))

    def __call__(self, state: PyTree, x: PyTree, *, batch_key: jax.Array | None, **extras: Any) -> Any:
        key, step = self._split(batch_key, extras | {"batch_key": batch_key})
        named, structure = jax.tree.flatten_with_path(self.cell)
        names = [jax.tree_util.keystr(path[-1:], simple=True) for path, _ in named]
        if not self.fields or not set(self.fields) <= set(names):
            raise ValueError(
                f"WeightDrop's fields must name weights of {type(self.cell).__name__}, which has "
                f"{tuple(dict.fromkeys(names))}, but are {self.fields}. Write WeightDrop(cell, rate, fields=...)."
            )
        leaves = [leaf for _, leaf in named]
        chosen = [index for index, name in enumerate(names) if name in self.fields]
        if any(names[index] == "state_weight" and jnp.ndim(leaves[index]) < 2 for index in chosen):
            raise ValueError(
                f"WeightDrop would scale the state_weight vector of {type(self.cell).__name__} by 1 / (1 - rate) "
                'at every step, and the state would explode. Use fields="input_weight", or Zoneout.'
            )
        if key is not None and self.rate != 0:
            for index, leaf_key in zip(chosen, keys_like(chosen, key), strict=True):
                leaves[index] = dropped(leaves[index], leaf_key, self.rate)
        return step(state, x, jax.tree.unflatten(structure, leaves))


def _traced(step: Callable[..., Any], state: PyTree, x: PyTree) -> tuple[eq.Traced, dict[Var, Any]]:
    """`step` as equations, and the values that they start from."""
    traced = eq.trace(step, state, x)
    arguments = zip(jax.tree.leaves(traced.arguments), map(jnp.asarray, jax.tree.leaves((state, x))), strict=True)
    return traced, traced.constants | dict(arguments)


def _read(values: dict[Var, Any], atoms: PyTree) -> PyTree:
    return jax.tree.map(lambda atom: eq.evaluate((), values, [atom])[0], atoms)
