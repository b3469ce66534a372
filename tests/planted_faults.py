"""Faults of several kinds, to put into the library on purpose: the random cells must find each."""

import jax.numpy as jnp
from jax import lax

from jaxrnn.backends import parallel
from jaxrnn.backends.cpu import engine, maths, passes, program, translate
from jaxrnn.core import primitive
from jaxrnn.plan import derivative, merging
from jaxrnn.plan import equations as eq
from jaxrnn.plan.loop import Loop


def inexact_sigmoid(logistic, x):
    return logistic(x) * 1.001


def tail_counted_twice(_, emitter, count, vector, identity):
    return vector


def constants_rounded(_, value):
    return program.constant(jnp.bfloat16(value))


def mask_forgotten_backwards(pull_back, plan, operands, *rest):
    return pull_back(plan, operands._replace(live=None), *rest)


def resets_a_step_late(run, loop, operands, backend):
    inputs = tuple(
        jnp.roll(array, 1, 1) if array.dtype == bool and array.ndim == 2 else array for array in operands.inputs
    )
    return run(loop, operands._replace(inputs=inputs), backend)


def term_of_a_shared_weight_dropped(defer, *arguments):
    def first_term(equation):
        return equation.replace(primitive=lax.copy_p, invars=equation.invars[:1], params={})

    deferred, terms = defer(*arguments)
    return tuple(first_term(e) if e.primitive.name == "add_any" else e for e in deferred), terms


def custom_rules_ignored(differentiate, loop, varied):
    equations, writes = eq.inline(loop.equations, loop.writes.flat(), {"custom_vjp_call": "call_jaxpr"}, None)
    return differentiate(loop.replace(equations=equations, writes=loop.results(writes)), varied)


def joined_matmuls_split_in_the_wrong_order(one_matmul, dots, *rest):
    return one_matmul(dots[::-1], *rest)


def cotangents_not_carried_through_time(_, loop, values):
    return set()


def maps_composed_in_the_wrong_order(compose, first, second):
    return compose(second, first)


# Each takes the function that it replaces, and then that function's arguments.
FAULTS = {
    inexact_sigmoid: (maths.FUNCTIONS, "logistic"),
    tail_counted_twice: (passes._Emitter, "without_first"),
    constants_rounded: (translate, "constant"),
    mask_forgotten_backwards: (derivative.Derivative, "pull_back"),
    resets_a_step_late: (primitive, "run"),
    term_of_a_shared_weight_dropped: (derivative, "_defer"),
    custom_rules_ignored: (derivative, "differentiate"),
    joined_matmuls_split_in_the_wrong_order: (merging, "_one_matmul"),
    cotangents_not_carried_through_time: (Loop, "fed_by"),
    maps_composed_in_the_wrong_order: (parallel, "_compose"),
}


def plant(fault, monkeypatch):
    owner, key = FAULTS[fault]
    original, replace = (
        (owner[key], monkeypatch.setitem) if isinstance(owner, dict) else (getattr(owner, key), monkeypatch.setattr)
    )
    replace(owner, key, lambda *arguments, **options: fault(original, *arguments, **options))
    monkeypatch.setattr(
        engine, "_generator_version", lambda: fault.__name__
    )  # so that no other test gets a faulty kernel
