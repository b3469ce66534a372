"""Pictures of gradient flow and of memory horizons. They need matplotlib."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from jaxrnn.analysis.flow import GradientFlow

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LABELS = {
    "state": "gradient by the state",
    "input": "gradient by the input",
    "weight": "size of the step's weight gradient",
    "share": "share of the weight gradient",
}
AS_WRITTEN: dict[str, Any] = {"parse_math": False, "usetex": False}  # a name with $ in it is no formula


def plot_gradient_flow(
    flows: GradientFlow | Mapping[Any, GradientFlow], quantity: str = "state", *, axes: Axes | None = None
) -> Axes:
    """Draws a line for each flow, named by its key, on `axes` or a new figure.

    "state" and "input" are medians over the rows against the steps back from each row's end; "weight" and
    "share" are against the step. All but "share" have a logarithmic scale, on which a zero leaves a gap.

    >>> flow = jaxrnn.analysis.gradient_flow(jaxrnn.Elman.init(jax.random.key(0), 3, 8), jnp.ones((2, 20, 3)))
    >>> jaxrnn.analysis.plot_gradient_flow({"Elman": flow}).get_yscale()
    'log'
    """
    if quantity not in LABELS:
        raise ValueError(f"quantity must be one of {', '.join(map(repr, LABELS))}, but is {quantity!r}.")
    named = flows if isinstance(flows, Mapping) else {"": flows}
    if not named or not all(isinstance(flow, GradientFlow) for flow in named.values()):
        raise TypeError("flows must be what gradient_flow returns, or a dict from names to one or more of them.")
    axes, lines, by_lag = axes or _new_axes(), [], quantity in ("state", "input")
    for flow in named.values():
        values = np.asarray(getattr(flow, quantity), np.float64)
        values = _median_by_lag(values, np.asarray(flow.lag)) if by_lag else values
        lines += axes.plot(values if quantity == "share" else np.where(values > 0, values, np.nan))
    axes.set(xlabel="steps back" if by_lag else "step", ylabel=LABELS[quantity])
    if quantity != "share" and any(np.isfinite(line.get_ydata()).any() for line in lines):
        axes.set_yscale("log")
    if isinstance(flows, Mapping):
        # The names go in afterwards, because a legend leaves out those that begin with an underscore.
        for text, name in zip(axes.legend(lines, ["name"] * len(lines)).get_texts(), named, strict=True):
            text.set(text=str(name), **AS_WRITTEN)
    return axes


def plot_memory_horizon(horizons: Mapping[Any, ArrayLike], *, axes: Axes | None = None) -> Axes:
    """Draws a bar for each result of `memory_horizon`, named by its key: the rows' median and their range.

    >>> len(jaxrnn.analysis.plot_memory_horizon({"Elman": [9, 12], "GRU": [180, 199]}).patches)
    2
    """
    if not isinstance(horizons, Mapping) or not horizons or not all(map(np.size, horizons.values())):
        raise TypeError("horizons must be a dict from names to one or more results of memory_horizon.")
    low, middle, high = np.array([np.percentile(np.asarray(rows), [0, 50, 100]) for rows in horizons.values()]).T
    axes, places = axes or _new_axes(), -np.arange(len(horizons))
    axes.barh(places, middle, xerr=[middle - low, high - middle])
    axes.set_yticks(places, [str(name) for name in horizons], **AS_WRITTEN)
    axes.set_xlabel("memory horizon in steps")
    return axes


def _median_by_lag(values: np.ndarray, lag: np.ndarray) -> np.ndarray:
    values, lag = values[lag >= 0], lag[lag >= 0]
    groups = np.split(values[np.argsort(lag)], np.cumsum(np.bincount(lag)))[:-1]
    return np.array([np.median(group) for group in groups])


def _new_axes() -> Axes:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("The plots of jaxrnn.analysis need matplotlib: pip install 'jaxrnn[plots]'.") from error
    return pyplot.subplots(layout="constrained")[1]
