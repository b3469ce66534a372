"""torch: its fused layers (oneDNN or cuDNN) wherever they apply, and scripted or compiled loops where not."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

from benchmarks import machine
from benchmarks.contenders import torch_cells, torch_training
from benchmarks.contenders.torch_cells import to_numpy
from benchmarks.entry import Entry
from benchmarks.problems import BUILT_IN, Arrays, Problem, Recurrence, Step, Training, state_count

COLUMN = "torch"
DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"

torch.set_num_threads(machine.cores())


def supports(platform: str) -> bool:
    return platform == "cpu" or (platform == "gpu" and torch.cuda.is_available())


def _set_precision(problem: Problem) -> None:
    """By default cuDNN takes TF32 and a matmul does not."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = problem.tf32


def entries(problem: Problem) -> Iterator[Entry]:
    _set_precision(problem)
    match problem:
        case Training():
            for variant, call, read in torch_training.variants(problem, DEVICE):
                yield _entry(COLUMN, variant, call, read)
        case Step():
            yield _step(problem)
        case Recurrence(mapped=None):
            if problem.cell in BUILT_IN:
                yield _fused(problem)
                if DEVICE == "cuda" and problem.dtype == "bfloat16":  # cuDNN has faster algorithms for float16
                    half = _fused(dataclasses.replace(problem, dtype="float16"))
                    yield half._replace(variant=f"{half.variant}, float16")
            if _needs_loop(problem):
                with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, but often fastest
                    scripted = torch.jit.script(torch_cells.loop(torch_cells.STEPS[problem.cell]))
                yield _looped(COLUMN, "scripted", problem, scripted)._replace(warm_ups=2)
        case Recurrence():
            yield _one_at_a_time(problem)
            yield _vmapped(problem)


def compiled_entries(problem: Problem) -> Iterator[Entry]:
    """Compiles the step alone, since `torch.compile` would unroll the loop and take minutes over it."""
    if isinstance(problem, Recurrence) and _needs_loop(problem):
        _set_precision(problem)
        torch.compiler.reset()
        step = torch.compile(torch_cells.STEPS[problem.cell], dynamic=False)
        yield _looped("torch-compile", "compiled step", problem, torch_cells.loop(step))


def _needs_loop(problem: Recurrence) -> bool:
    return problem.cell not in BUILT_IN or problem.resets is not None


def _tensor(array: np.ndarray, dtype: str) -> Tensor:
    return torch.tensor(np.ascontiguousarray(array), dtype=getattr(torch, dtype), device=DEVICE)


def _entry(column: str, variant: str, call: Callable[[], Any], read: Callable[[Any], Any]) -> Entry:
    def synchronised() -> Any:
        result = call()
        torch.cuda.synchronize()
        return result

    def peak_bytes() -> int:
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        synchronised()
        return torch.cuda.max_memory_allocated() - held

    if DEVICE == "cpu":
        return Entry(column, variant, call, read)
    return Entry(column, variant, synchronised, read, peak_bytes=peak_bytes)


def _recurrence(
    column: str,
    variant: str,
    problem: Recurrence,
    apply: Callable[[Tensor], Tensor],
    weights: list[Tensor],
    export: Callable[[list[Tensor]], Arrays],
) -> Entry:
    xs = _tensor(problem.xs, problem.dtype)
    if problem.mode != "gradient":
        forward = torch.inference_mode()(lambda: apply(xs)[-1] if problem.mode == "encode" else apply(xs))
        return _entry(column, variant, forward, lambda ys: {"ys": to_numpy(ys)})
    xs.requires_grad_()
    return _entry(
        column,
        variant,
        lambda: _gradient(apply(xs), [xs, *weights]),
        lambda gradients: {"xs": to_numpy(gradients[0]), "weights": export(gradients[1:])},
    )


def _gradient(ys: Tensor, leaves: list[Tensor]) -> tuple[Tensor, ...]:
    # The derivative of the sum of squares is written out, since XLA reduces its contenders' to the same.
    return torch.autograd.grad(ys, leaves, 2 * ys.detach())


def _layer(problem: Recurrence | Step, weights: Arrays) -> torch.nn.RNNBase:
    return torch_cells.fused(problem.cell, [[weights]], DEVICE, getattr(torch, problem.dtype))


def _fused(problem: Recurrence) -> Entry:
    layer = _layer(problem, problem.weights)
    variant = "cuDNN" if torch_cells.uses_cudnn(layer) else "fused"
    layer.train(problem.mode == "gradient")  # in training mode, cuDNN saves for a gradient whether or not one follows
    rest = torch_cells.trained(layer), functools.partial(torch_cells.from_torch_order, problem.cell)
    if problem.resets is None:
        return _recurrence(COLUMN, variant, problem, lambda xs: layer(xs)[0], *rest)

    # Each piece between two resets is a row of a packed batch. Working out the order is not timed.
    places = np.arange(problem.steps * problem.batch).reshape(problem.steps, problem.batch)
    pieces = [
        torch.tensor(piece)
        for row, resets in zip(places.T, problem.resets.T, strict=True)
        for piece in np.split(row, 1 + np.flatnonzero(resets[1:]))
    ]
    pieces.sort(key=len, reverse=True)
    packed = pack_padded_sequence(torch.nn.utils.rnn.pad_sequence(pieces), [len(piece) for piece in pieces])
    packed = packed._replace(data=packed.data.to(DEVICE))
    inverse = packed.data.argsort()

    def apply(xs: Tensor) -> Tensor:
        ys = layer(packed._replace(data=xs.flatten(0, 1).index_select(0, packed.data)))[0].data
        return ys.index_select(0, inverse).unflatten(0, xs.shape[:2])

    return _recurrence(COLUMN, "packed", problem, apply, *rest)


def _zero_state(problem: Recurrence, batch: int) -> list[Tensor]:
    return [_tensor(np.zeros((batch, problem.width)), problem.dtype) for _ in range(state_count(problem.cell))]


def _looped(column: str, variant: str, problem: Recurrence, run: Callable[..., Tensor]) -> Entry:
    weights = {name: _tensor(array, problem.dtype).requires_grad_() for name, array in problem.weights.items()}
    keep = None if problem.resets is None else _tensor(~problem.resets[..., None], problem.dtype)
    # A start that needs a gradient, like every later state, spares `torch.compile` a second compilation.
    state = [part.requires_grad_() for part in _zero_state(problem, problem.batch)]

    def export(gradients: list[Tensor]) -> Arrays:
        return dict(zip(weights, map(to_numpy, gradients), strict=True))

    return _recurrence(column, variant, problem, lambda xs: run(weights, state, xs, keep), [*weights.values()], export)


def _one_at_a_time(problem: Recurrence) -> Entry:
    """The fused layers have no rule for `vmap`, so this calls them in a loop."""
    xs = _tensor(problem.xs, problem.dtype)
    if problem.mapped == "examples":
        layer = _layer(problem, problem.weights)
        jobs = [(layer, row.contiguous().requires_grad_()) for row in xs.split(1, 1)]
    else:
        members = [{name: array[k] for name, array in problem.weights.items()} for k in range(problem.members)]
        jobs = [(_layer(problem, weights), xs.requires_grad_()) for weights in members]

    def call() -> list[tuple[Tensor, ...]]:
        return [_gradient(layer(xs)[0], [xs, *torch_cells.trained(layer)]) for layer, xs in jobs]

    def read(results: list[Any]) -> Any:
        weights = [torch_cells.from_torch_order(problem.cell, result[1:]) for result in results]
        rows = [to_numpy(result[0]) for result in results]
        return {
            "xs": np.concatenate(rows, 1) if problem.mapped == "examples" else np.stack(rows),
            "weights": {name: np.stack([one[name] for one in weights]) for name in problem.weights},
        }

    return _entry(COLUMN, "fused, in a loop", call, read)


def _vmapped(problem: Recurrence) -> Entry:
    run, examples = torch_cells.loop(torch_cells.STEPS[problem.cell]), problem.mapped == "examples"
    state = _zero_state(problem, 1 if examples else problem.batch)

    def loss(weights: dict[str, Tensor], xs: Tensor) -> Tensor:
        return run(weights, state, xs[:, None] if examples else xs, None).square().sum()

    gradient = torch.func.grad(loss, (0, 1))
    mapped = torch.func.vmap(gradient, (None, 1), (0, 1)) if examples else torch.func.vmap(gradient, (0, None))
    weights = {name: _tensor(array, problem.dtype) for name, array in problem.weights.items()}
    xs = _tensor(problem.xs, problem.dtype)

    def read(result: Any) -> Any:
        return {"weights": {name: to_numpy(tensor) for name, tensor in result[0].items()}, "xs": to_numpy(result[1])}

    return _entry(COLUMN, "vmap", lambda: mapped(weights, xs), read)


def _step(problem: Step) -> Entry:
    kind = {"elman": torch.nn.RNNCell, "gru": torch.nn.GRUCell, "lstm": torch.nn.LSTMCell}[problem.cell]
    cell = kind(problem.width, problem.width, device=DEVICE, dtype=getattr(torch, problem.dtype)).requires_grad_(False)
    for parameter, array in zip(cell.parameters(), torch_cells.torch_order(problem.weights), strict=True):
        parameter.copy_(_tensor(array, problem.dtype))
    x, *state = (_tensor(array, problem.dtype) for array in (problem.x, *problem.state))
    call = (lambda: cell(x, tuple(state))[0]) if problem.cell == "lstm" else (lambda: cell(x, state[0]))
    return _entry(COLUMN, "cell", call, lambda y: {"y": to_numpy(y)})
