"""Every function and every kind of pass in three small cells, since random cells take too long to emulate."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support import assert_close, normal, total

import jaxrnn
from jaxrnn.backends.cpu import maths

WIDTH = 37  # whole vectors of every width, and a part of one


def on_both(step, weights):
    cell = jaxrnn.as_cell(step, weights, lambda _: np.linspace(0.1, 0.9, WIDTH, dtype=np.float32))

    def loss(cell, xs, memory, backend):
        results = jaxrnn.scan(cell, xs, context=memory, lengths=np.int32([3, 1, 0, 2]), backend=backend)
        return total(results), results

    run = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True), static_argnums=3)
    assert_close(*(run(cell, normal(4, 3, WIDTH), normal(4, 5, WIDTH), name) for name in ("kernel", "reference")), 2e-4)


def test_folds():
    def step(weight, h, x, *, context):
        h = jax.nn.standardize(h @ weight + x) + jax.nn.softmax(context @ h) @ context
        return jnp.tanh(h) + h.min() / 9, jax.nn.sigmoid(4 + h).prod()

    on_both(step, normal(WIDTH, WIDTH) / 6)


def test_strides_flags_and_rounding():
    def step(_, h, x, *, context):
        flags = ((h > 0.1) & ~(x <= 0.2)) | ((h < -1) ^ jnp.isfinite(h))
        steps = jnp.floor(h) + jnp.ceil(h) + jnp.round(h) + lax.round(h) + jnp.sign(h)
        return jnp.where(flags, jnp.abs(h), jnp.clip(h[::-1], -1, 1)) * x + steps / 7, jnp.sqrt(1 + h[::2] ** 2)

    on_both(step, ())


def test_the_c_library():
    def step(_, h, x, *, context):
        small = lax.stop_gradient(0.5 + jnp.tanh(h + x) / 4)
        binary = {"atan2": lambda v: lax.atan2(v, x), "pow": lambda v: v**x, "acosh": lambda v: lax.acosh(1 + v)}
        values = [(binary.get(name) or getattr(lax, name, jnp.log2))(small) for name in maths.LIBM]
        return jax.nn.gelu(h, approximate=False) + lax.rem(small, 0.2), tuple(values)

    on_both(step, ())
