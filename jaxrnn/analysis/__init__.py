"""Seeing how far back a model's gradient reaches, for any layer."""

from jaxrnn.analysis.flow import GradientFlow, gradient_flow, memory_horizon, step_gradients
from jaxrnn.analysis.plots import plot_gradient_flow, plot_memory_horizon

__all__ = [
    "GradientFlow",
    "gradient_flow",
    "memory_horizon",
    "plot_gradient_flow",
    "plot_memory_horizon",
    "step_gradients",
]
