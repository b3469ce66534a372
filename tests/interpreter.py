"""Evaluating a traced program with NumPy, which for small arrays is far quicker than compiling it with XLA."""

import functools

import jax
import numpy as np
from jax.extend.core import Literal
from scipy import special


@np.errstate(all="ignore")
def evaluate(jaxpr, arrays, expansions):
    """`expansions` has, by a primitive's name, a function from its parameters to the JAX code to run instead."""
    values = dict(zip(getattr(jaxpr, "jaxpr", jaxpr).constvars, getattr(jaxpr, "consts", ()), strict=True))
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    values.update(zip(jaxpr.invars, arrays, strict=True))

    def read(atom):
        return _typed(atom.val, atom) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = _apply(equation, [*map(read, equation.invars)], expansions)
        for var, result in zip(
            equation.outvars, results if equation.primitive.multiple_results else [results], strict=True
        ):
            values[var] = _typed(result, var)
    return [*map(read, jaxpr.outvars)]


def _typed(value, atom):
    dtype = atom.aval.dtype
    return np.asarray(value, dtype) if isinstance(dtype, np.dtype) else value  # a random key stays with JAX


def _apply(equation, operands, expansions):
    name, params = equation.primitive.name, equation.params
    if name in ELEMENTWISE:
        return ELEMENTWISE[name](*operands)
    if name in OTHERS and all(isinstance(atom.aval.dtype, np.dtype) for atom in equation.outvars):
        return OTHERS[name](params, *operands)
    if name in CALLS:
        return evaluate(params[CALLS[name]], operands, expansions)
    if name == "scan":
        return _scan(equation, operands, expansions)
    if name == "cond":
        return evaluate(params["branches"][int(operands[0])], operands[1:], expansions)
    if name in expansions:
        return evaluate(jax.make_jaxpr(expansions[name](**params))(*operands), operands, expansions)
    return equation.primitive.bind(*operands, **equation.primitive.get_bind_params(params))


def _scan(equation, operands, expansions):
    params, order = equation.params, slice(None, None, -1 if equation.params["reverse"] else 1)
    fixed, carried = (
        map(len, params["ft_in"].unpack()[:2]) if "ft_in" in params else (params["num_consts"], params["num_carry"])
    )
    carry, outputs = operands[fixed : fixed + carried], []
    for time in range(params["length"])[order]:
        items = [array[time] for array in operands[fixed + carried :]]
        results = evaluate(params["jaxpr"], [*operands[:fixed], *carry, *items], expansions)
        carry = results[:carried]
        outputs.append(results[carried:])
    return [*carry, *map(np.stack, zip(*outputs[order], strict=True))]


def _broadcast(params, x):
    kept, shape = params["broadcast_dimensions"], params["shape"]
    widened = np.reshape(x, np.shape(x) + (1,) * (len(shape) - len(kept)))
    return np.broadcast_to(np.moveaxis(widened, range(len(kept)), kept), shape)


def _slice(params, x):
    strides = params["strides"] or [1] * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _pad(params, x, filler):
    for axis, (low, high, gap) in enumerate(params["padding_config"]):
        x = np.moveaxis(x, axis, 0)
        padded = np.full((low + len(x) + max(0, len(x) - 1) * gap + high, *x.shape[1:]), filler)
        places = low + np.arange(len(x)) * (gap + 1)
        inside = (places >= 0) & (places < len(padded))
        padded[places[inside]] = x[inside]
        x = np.moveaxis(padded, 0, axis)
    return x


def _dot(params, x, y):
    (summed_x, summed_y), (shared_x, shared_y) = params["dimension_numbers"]
    left, right = list(range(x.ndim)), list(range(x.ndim, x.ndim + y.ndim))
    for one, other in zip((*summed_x, *shared_x), (*summed_y, *shared_y), strict=True):
        right[other] = one
    free = [label for label in left + right if label not in (*summed_x, *shared_x)]
    return np.einsum(x, left, y, right, [*shared_x, *free])


def _sort(params, *arrays):
    order = np.lexsort(arrays[: params["num_keys"]][::-1], params["dimension"])
    return [np.take_along_axis(array, order, params["dimension"]) for array in arrays]


def _gather(params, x, indices):
    """For indices that are in range."""
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    rank = indices.ndim - 1 + len(numbers.offset_dims)
    leading = [axis for axis in range(rank) if axis not in numbers.offset_dims]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    places = [np.zeros((1,) * rank, int) for _ in range(x.ndim)]

    def along(axis, count):
        return np.arange(count).reshape([-1 if other == axis else 1 for other in range(rank)])

    for column, axis in enumerate(numbers.start_index_map):
        places[axis] = np.expand_dims(indices[..., column], numbers.offset_dims)
    for axis, source in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        places[axis] = along(leading[source], x.shape[axis])
    for axis, target in zip([a for a in range(x.ndim) if a not in dropped], numbers.offset_dims, strict=True):
        places[axis] = places[axis] + along(target, sizes[axis])
    return x[tuple(places)]


def _running(function):
    def rule(params, x):
        flip = functools.partial(np.flip, axis=params["axis"] if params["reverse"] else ())
        return flip(function.accumulate(flip(x), params["axis"]))

    return rule


def _reduction(function):
    return lambda params, x: function.reduce(x, tuple(params["axes"]))


def _round(params, x):
    to_even = params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
    return np.rint(x) if to_even else np.trunc(x + np.copysign(0.5, x))


CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_vmap_call": "call"}
CALLS |= dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr")
SAME_NAMES = "abs add cbrt ceil cos cosh exp exp2 expm1 floor log log1p log2 sign sin sinh sqrt square tan tanh"
SAME_NAMES += " acos acosh asin asinh atan atan2 atanh pow"
OTHER_NAMES = "add_any:add sub:subtract mul:multiply div:divide rem:fmod neg:negative max:maximum min:minimum eq:equal"
OTHER_NAMES += " ne:not_equal lt:less le:less_equal gt:greater ge:greater_equal is_finite:isfinite and:bitwise_and"
OTHER_NAMES += " or:bitwise_or xor:bitwise_xor not:invert"
ELEMENTWISE = {
    **{name: getattr(np, name) for name in SAME_NAMES.split()},
    **{ours: getattr(np, theirs) for ours, theirs in (pair.split(":") for pair in OTHER_NAMES.split())},
    **dict.fromkeys(("copy", "stop_gradient", "name", "convert_element_type"), lambda x: x),
    "logistic": special.expit,
    "erf": special.erf,
    "erfc": special.erfc,
    "rsqrt": lambda x: x**-0.5,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    **dict.fromkeys(("fma", "fmuladd"), lambda x, y, z: x * y + z),
    "polynomial": lambda x, *terms: sum(term * x**power for power, term in enumerate(terms)),
    "clamp": lambda low, x, high: np.clip(x, low, high),
}
OTHERS = {
    "select_n": lambda _, which, *cases: np.where(which, *cases[::-1]) if len(cases) == 2 else np.choose(which, cases),
    "integer_pow": lambda params, x: x ** params["y"],
    "round": _round,
    "bitcast_convert_type": lambda params, x: x.view(params["new_dtype"]),
    "iota": lambda params: np.indices(params["shape"])[params["dimension"]],
    "broadcast_in_dim": _broadcast,
    "reshape": lambda params, x: x.transpose(params["dimensions"] or range(x.ndim)).reshape(params["new_sizes"]),
    "squeeze": lambda params, x: np.squeeze(x, params["dimensions"]),
    "transpose": lambda params, x: np.transpose(x, params["permutation"]),
    "rev": lambda params, x: np.flip(x, params["dimensions"]),
    "tile": lambda params, x: np.tile(x, params["reps"]),
    "slice": _slice,
    "pad": _pad,
    "gather": _gather,
    "split": lambda params, x: np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"]),
    "unstack": lambda params, x: list(np.moveaxis(x, params["axis"], 0)),
    "concatenate": lambda params, *arrays: np.concatenate(arrays, params["dimension"]),
    "stack": lambda params, *arrays: np.stack(arrays, params["axis"]),
    "dot_general": _dot,
    "sort": _sort,
    "argmax": lambda params, x: np.argmax(x, *params["axes"]),
    "cumsum": _running(np.add),
    "cummax": _running(np.maximum),
    **{f"reduce_{name}": _reduction(ELEMENTWISE[name]) for name in ("max", "min", "and", "or")},
    "reduce_sum": _reduction(np.add),
    "reduce_prod": _reduction(np.multiply),
}
