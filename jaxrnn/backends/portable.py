"""The plan on an accelerator, with nothing but XLA's own operations."""

from __future__ import annotations

from jaxrnn.backends import parallel, scan, unrolled
from jaxrnn.plan import equations as eq
from jaxrnn.plan.loop import Loop, Operands, Results
from jaxrnn.weights import widened

# Limits of the associative scan under "auto", which makes several passes over every step's slopes and offsets.
FEWEST_STEPS = 64  # below which it saves few launches for its longer compiling
LARGEST_STEP = 2**19  # bytes, above which a step of the loop takes longer than its launch
LARGEST_RUN = 2**28  # bytes, which bound the memory that it adds


def choose(loop: Loop, backend: str, copies: int = 1) -> tuple[str, str]:
    """The back end that `run` takes for `backend`, and why. `vmap` runs so many `copies` of the loop at once."""
    if backend == "scan":
        return "scan", "it was asked for"
    if reason := parallel.obstacle(loop):
        return "scan", f"no kernel has been tested on this device, and {reason}"
    if backend == "parallel":
        return "parallel", "it was asked for"
    if reason := _against_parallel(loop, copies):
        return "scan", f'it is linear, but {reason}; backend="parallel" takes it all the same'
    return "parallel", "its new state is an elementwise affine function of the old"


def _against_parallel(loop: Loop, copies: int) -> str | None:
    if not all(isinstance(size, int) for size in (loop.batch, loop.steps, copies)):
        return "its shape is symbolic"
    _, of_state = eq.partition(eq.needed(loop.equations, loop.writes.state), loop.reads.state)
    types = {var.aval.dtype for var in (*loop.reads.state, *eq.written_by(of_state)) if eq.is_inexact(var)}
    if any(dtype != widened(dtype) for dtype in types):
        return "its state passes through half precision, in which the order of the steps shows"
    step = copies * loop.batch * parallel.map_size(loop)
    if loop.steps < FEWEST_STEPS:
        return "it is short"
    if step > LARGEST_STEP:
        return "each step is large enough to keep the device busy"
    if step * loop.steps > LARGEST_RUN:
        return f"the slopes and offsets of all steps would take {step * loop.steps >> 20} MiB"
    return None


def run(loop: Loop, backend: str, operands: Operands, copies: int = 1) -> Results:
    chosen, _ = choose(loop, backend, copies)
    return scan.around(parallel.run if chosen == "parallel" else unrolled.run, loop, operands)


def cuda_graph_options() -> dict[str, str | bool | int]:
    """The `compiler_options` with which XLA records whole time loops in a CUDA graph, for the outermost `jax.jit`.

    `fit` takes them too. They change nothing on other devices, and their effect on speed has not been measured.

    >>> cell = jaxrnn.GRU.init(jax.random.key(0), 3, 8)
    >>> run = jax.jit(jaxrnn.scan, compiler_options=jaxrnn.cuda_graph_options())
    >>> run(cell, jnp.ones((2, 5, 3)))[1].shape
    (2, 5, 8)
    """
    # The list replaces XLA's own, so it repeats what that holds.
    commands = "FUSION", "CUBLAS", "CUBLASLT", "CUDNN", "CUSTOM_CALL", "DYNAMIC_SLICE_FUSION", "CONDITIONAL", "WHILE"
    return {
        "xla_gpu_enable_command_buffer": ",".join(commands),
        "xla_gpu_command_buffer_unroll_loops": True,
        "xla_gpu_graph_min_graph_size": 1,
    }
