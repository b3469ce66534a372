"""`explain` says what each layer runs on, and the kernel says why it refuses one."""

import catalog
import jax
import pytest
from support import normal

import jaxrnn

XS, SORTING = normal(2, 4, 3), catalog.BY_NAME["sorting"].layer


def test_each_layer_has_an_entry_in_the_order_in_which_they_run():
    report = jaxrnn.explain(catalog.BY_NAME["tagger"].layer, jax.ShapeDtypeStruct((2, 4), "int32"))
    assert [(line.path, line.layer, line.backend) for line in report.entries] == [
        ("layer.layers[0]", "Embedding", "xla"),
        ("layer.layers[1].layer.forward", "Elman", "kernel"),
        ("layer.layers[1].layer.backward", "Elman", "kernel"),
        ("layer.layers[2].layers[0]", "FunctionLayer", "xla"),
        ("layer.layers[2].layers[1]", "Linear", "xla"),
    ]
    assert all(line.path in str(report) and line.reason in str(report) for line in report.entries)


@pytest.mark.parametrize("backend", ["reference", "scan"])
def test_a_back_end_that_was_asked_for(backend):
    (line,) = jaxrnn.explain(catalog.BY_NAME["GRU"].layer, XS, backend=backend).entries
    assert (line.backend, line.gradient_backend) == (backend, backend)


def test_explain_names_the_operation_that_is_in_the_way():
    (line,) = jaxrnn.explain(SORTING, XS).entries
    assert (line.backend, line.gradient_backend) == ("scan", "scan")
    assert "sort" in line.reason


def test_the_kernel_names_it_too():
    with pytest.raises(ValueError, match=r'backend="kernel" cannot run.*sort.*"auto"'):
        jaxrnn.scan(SORTING, XS, backend="kernel")


def test_an_operation_that_can_leave_the_loop_is_not_in_the_way():
    def step(cell, state, x):
        state, y = cell(state, jax.numpy.sort(x))
        return state, jax.numpy.sort(y)

    cell = jaxrnn.as_cell(step, catalog.BY_NAME["Elman"].layer, jaxrnn.Elman.initial_state)
    (line,) = jaxrnn.explain(cell, XS).entries
    assert (line.backend, line.gradient_backend) == ("kernel", "kernel"), line.reason
