"""What random cells are made of. An operation takes two vectors of one length and its `Tools`, and gives a vector.

Each is finite, with a finite derivative, for any finite operands. Thresholds are odd numbers, which no value hits.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

MEMORY = 5, 9  # the shape of a row's context
TABLE_SIZE = 6
MOST_ELEMENTS = 64  # the kernel takes any rearrangement of so many


@dataclasses.dataclass
class Tools:
    weight: Callable  # from a shape; all that ask for one shape share one weight
    memory: jax.Array | None
    token: jax.Array | None
    key: jax.Array | None
    width: int = 1  # for a result whose length is free
    rng: np.random.Generator | None = None  # for the operation's own choices


def fit(x, width):
    """`x` cut or repeated to `width`."""
    return x[:width] if len(x) >= width else jnp.tile(x, -(-width // len(x)))[:width]


def identity_with_rule(rule):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, cotangent: (rule(cotangent),))
    return function


halved_gradient = identity_with_rule(lambda cotangent: cotangent / 2)
clipped_gradient = identity_with_rule(lambda cotangent: jnp.clip(cotangent, -0.3, 0.3))

wrong_slope = jax.custom_jvp(lambda x: jnp.sin(x) + 0.1)
wrong_slope.defjvp(lambda primals, tangents: (wrong_slope(*primals), 0.3 * tangents[0]))

sign_feedback = jax.custom_vjp(lambda x, matrix: x @ matrix)
sign_feedback.defvjp(
    lambda x, matrix: (x @ matrix, (x, matrix)),
    lambda saved, cotangent: (0.2 * jnp.sign(saved[1]) @ cotangent, jnp.outer(saved[0], cotangent)),
)


def gates(a, b, tools):
    """Several matmuls of one vector, which the plan joins."""
    wide = a @ tools.weight(len(a), 2 * len(a))
    keep, new = jnp.split(wide, 2)
    return jax.nn.sigmoid(keep) * b + jnp.tanh(new + a @ tools.weight(len(a), len(a)))


def small_tensor(a, rng):
    shape = tuple(rng.permutation([rng.integers(1, 3), rng.integers(1, 4), rng.choice([1, 2, 3, 9])]).tolist())
    return fit(a, math.prod(shape)).reshape(shape)


def moved(x, b, rng):
    """`x` after a random rearrangement, reduction or product with a broadcast of `b`."""
    axis, order = int(rng.integers(x.ndim)), rng.permutation(x.ndim).tolist()
    size, axes = x.shape[axis], tuple(order[: rng.integers(1, 3)])
    padding = [(0, 0, 0)] * x.ndim
    padding[axis] = int(rng.integers(-1, 3)), int(rng.integers(1, 3)), int(rng.integers(2))
    moves = [
        lambda: x.transpose(order),
        lambda: jnp.flip(x, axes),
        lambda: lax.reshape(x, x.shape[::-1], order),
        lambda: lax.slice_in_dim(x, int(rng.integers(size)), size, int(rng.integers(1, 3)), axis),
        lambda: lax.pad(x, b[0], padding),
        lambda: jnp.concatenate([x, -x], axis),
        lambda: jnp.tile(x, [1 + (other == axis) for other in range(x.ndim)]),
        lambda: x * lax.broadcast_in_dim(jnp.tanh(fit(b, size)), x.shape, (axis,)),
        lambda: x - x.mean(axes, keepdims=True) / 2,
        lambda: x.sum(axes, keepdims=True) / 3,
        lambda: x.max(axes, keepdims=True),
    ]
    result = moves[rng.integers(len(moves))]()
    return result if result.size <= MOST_ELEMENTS else x


def rearranged(a, b, tools):
    x = small_tensor(a, tools.rng)
    for _ in range(tools.rng.integers(1, 4)):
        x = moved(x, b, tools.rng)
    return x.reshape(-1)[:40]


def contracted(a, b, tools):
    """An einsum of two computed values, or of one with a weight."""
    own, weighted = ("ij,j->i", "ij,i->j", "ij,ij->i", "ij,ji->j", "i,j->ji", "ij,ij->"), ("ij,jik->k", "i,jik->kj")
    formula = tools.rng.choice(own + weighted)
    sizes = dict(zip("ijk", tools.rng.choice([1, 2, 3, 5], 3).tolist(), strict=True))
    left, right = (tuple(map(sizes.get, part)) for part in formula.split("->")[0].split(","))
    other = tools.weight(*right) if formula in weighted else jnp.tanh(fit(b, math.prod(right))).reshape(right)
    return jnp.einsum(formula, fit(a, math.prod(left)).reshape(left), other).reshape(-1)


def through(dtype):
    """The square of a multiple of 1/4, which is exact however much precision XLA keeps."""
    return lambda a, b, _: b * jnp.square((jnp.floor(4 * jnp.tanh(a) + 0.37) / 4).astype(dtype)).astype(a.dtype)


def without_sign_bit(x):
    kind = np.dtype(f"int{8 * x.dtype.itemsize}")
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, kind) & np.iinfo(kind).max, x.dtype)


def within(function, centre=0.0):
    """`function`, on an interval of radius 0.8."""
    return lambda a, *_: function(centre + 0.8 * jnp.tanh(a))


def constant(like):
    return np.linspace(-1, 1, len(like), dtype=like.dtype)


COMMON = {
    "add": lambda a, b, _: a + b,
    "gate": lambda a, b, _: a * jax.nn.sigmoid(b),
    "right matmul": lambda a, b, t: a @ t.weight(len(a), t.width),
    "left matmul": lambda a, b, t: t.weight(t.width, len(a)) @ a,
    "gates": gates,
    "rearranged": rearranged,
}
WEIGHTED = {
    "tied matmul": lambda a, b, t: jnp.tanh(a @ t.weight(len(a), t.width)) @ t.weight(len(a), t.width).T,
    "derived matrix": lambda a, b, t: a @ jnp.tanh(t.weight(len(a), t.width)),
    "weight": lambda a, b, t: a * t.weight(len(a)) + t.weight(),
    "derived weight": lambda a, b, t: a * jax.nn.sigmoid(t.weight(len(a))),
    "matrix as a value": lambda a, b, t: jnp.tanh(a[:, None] + t.weight(len(a), t.width)).mean(0),
    "contracted": contracted,
    "constant": lambda a, b, _: a + constant(a),
    "constant matrix": lambda a, b, _: a @ jnp.asarray(np.outer(constant(a), np.cos(constant(a))) / len(a)),
    "attend": lambda a, b, t: jax.nn.softmax(t.memory @ fit(a, MEMORY[1])) @ t.memory,
    "from the context": lambda a, b, t: a * jnp.tanh(t.memory[0] @ t.weight(MEMORY[1], len(a))),
    "look up": lambda a, b, t: a + t.weight(TABLE_SIZE, len(a))[t.token],
    "noise": lambda a, b, t: a * fit(jax.random.uniform(t.key, (3,), a.dtype), len(a)),
}
ELEMENTWISE = {
    "subtract": lambda a, b, _: a - 0.5 * b,
    "divide": lambda a, b, _: a / (1 + jnp.square(b)),
    "maximum": lambda a, b, _: jnp.maximum(a, 0.1 - 0.7 * b),
    "minimum": lambda a, b, _: jnp.minimum(a, b),
    "clamp": lambda a, b, _: lax.clamp(*np.array([-0.43], a.dtype), a, *np.array([0.61], a.dtype)),
    "and": lambda a, b, _: jnp.where((a > 0.123) & ~(b < -0.317), a, -b),
    "or": lambda a, b, _: jnp.where(((a >= 0.123) | (b <= -0.317)) ^ (b > 0.71), a, 0.5),
    "finite": lambda a, b, _: jnp.where(jnp.isfinite(jnp.where(a > 0.123, jnp.inf, a)), a, b),
    "as a flag": lambda a, b, _: b * jax.nn.relu(a + 0.013).astype(bool).astype(a.dtype),
    "sign": lambda a, b, _: jnp.sign(a + 0.013) * jnp.abs(b + 0.017),
    "ceiling": lambda a, b, _: jnp.ceil(a + 0.37) - b,
    "round": lambda a, b, _: jnp.round(a + 0.13) - lax.round(b + 0.29) / 2 + b,
    "remainder": lambda a, b, _: lax.rem(a + 0.013, np.array(0.73, a.dtype)),
    "bits": lambda a, b, _: jnp.tanh(b) * without_sign_bit(a),
    "bfloat16": through(jnp.bfloat16),
    "float16": through(jnp.float16),
    "relu": lambda a, b, _: jax.nn.relu(a + 0.013),
    "elu": lambda a, b, _: jax.nn.elu(a),
    "gelu": lambda a, b, _: jax.nn.gelu(a),
    "exact gelu": lambda a, b, _: jax.nn.gelu(a, approximate=False),
    "softplus": lambda a, b, _: jax.nn.softplus(a),
    "whole powers": lambda a, b, _: jnp.tanh(a) ** 3 + (1 + b * b) ** -2,
    "power": lambda a, b, _: (2 + jnp.tanh(a)) ** jnp.tanh(b),
    "angle": lambda a, b, _: jnp.arctan2(a, 1 + b * b),
    **{name: within(getattr(lax, name)) for name in ("exp", "exp2", "expm1", "log1p", "erf", "erfc")},
    **{name: within(getattr(lax, name)) for name in ("sin", "cos", "tan", "sinh", "cosh")},
    **{name: within(getattr(lax, name)) for name in ("asin", "acos", "atan", "asinh", "atanh")},
    **{name: within(getattr(lax, name), 2.0) for name in ("log", "sqrt", "rsqrt", "cbrt", "acosh")},
}
NEWER = {  # primitives that older versions of JAX lack
    "log2": lambda a, b, _: lax.log2(2 + jnp.tanh(a)),
    "one_minus_square": lambda a, b, _: lax.one_minus_square(jnp.tanh(a)),
    "fma": lambda a, b, _: lax.fma(a, jnp.tanh(b), b),
    "polynomial": lambda a, b, _: lax.polynomial(jnp.tanh(a), [0.2, b, -0.5]),
}
SHAPED = {
    "softmax": lambda a, b, _: jax.nn.softmax(a),
    "normalise": lambda a, b, _: (a - a.mean()) * lax.rsqrt(a.var() + 0.5),
    "largest": lambda a, b, _: b + a.max(),
    "smallest": lambda a, b, _: a.min(keepdims=True),
    "product": lambda a, b, _: b * (1 + 0.1 * jnp.tanh(a[:3])).prod(),
    "fixed product": lambda a, b, _: b * lax.stop_gradient(1 + 0.1 * jnp.tanh(a)).prod(),  # else JAX rewrites it
    "any and all": lambda a, b, _: jnp.where((a > 0.71).any() ^ (b > -0.71).all(), a, b / 2),
    "inner": lambda a, b, _: jnp.tanh(a @ b / len(a))[None],
    "element": lambda a, b, _: b * jnp.tanh(a[-1]),
    "join": lambda a, b, t: fit(jnp.concatenate([a[len(a) // 2 :], b]), t.width),
    "reverse": lambda a, b, _: a[::-1] + b,
    "stride": lambda a, b, _: a[::2],
    "roll": lambda a, b, _: jnp.roll(jnp.append(a, b[0]), 1)[:40],
    "pad": lambda a, b, t: jnp.pad(a, (2, 1), constant_values=0.3)[: t.width],
    "columns": lambda a, b, t: jnp.tanh(jnp.outer(a, fit(b, t.width))).mean(0),
    "rows": lambda a, b, t: jnp.tanh(a[:, None] + fit(b, t.width)[None]).mean(1),
    "interleave": lambda a, b, t: jnp.stack([a[:9], b[:9]], 1).reshape(-1),
    "unstack": lambda a, b, _: jnp.subtract(*jnp.unstack(jnp.stack([a, b / 2]) ** 2 / (1 + a * a + b * b)[None])),
}
DERIVATIVES = {
    "stop gradient": lambda a, b, _: a + lax.stop_gradient(b),
    "linear rule": lambda a, b, _: halved_gradient(a),
    "clipping rule": lambda a, b, _: clipped_gradient(a),
    "forward rule": lambda a, b, _: wrong_slope(a),
    "rule with a weight": lambda a, b, t: sign_feedback(a, t.weight(len(a), t.width)),
    "checkpoint": lambda a, b, _: jax.checkpoint(jnp.tanh)(a),
    "named copy": lambda a, b, _: checkpoint_name(jnp.copy(a), "copy"),
}
SELF_CONTAINED = COMMON | ELEMENTWISE | SHAPED | DERIVATIVES  # these need no context, token or key
SUPPORTED = SELF_CONTAINED | WEIGHTED
SUPPORTED |= {name: operation for name, operation in NEWER.items() if hasattr(lax, name)}
UNSUPPORTED = {
    "cumsum": lambda a, b, _: jnp.cumsum(a) / len(a),
    "sort": lambda a, b, _: jnp.sort(a),
    "chosen element": lambda a, b, _: b * jnp.tanh(a[b.argmax()]),
    "cond": lambda a, b, _: lax.cond(a[0] > 0.123, jnp.sin, jnp.tanh, b),
    "inner loop": lambda a, b, t: lax.fori_loop(0, 2, lambda _, v: jnp.tanh(v * t.weight(len(a))), a),
    "matrix product": lambda a, b, t: (jnp.stack([a, b]) @ t.weight(len(a), t.width)).mean(0),
}
OPERATIONS = SUPPORTED | UNSUPPORTED
