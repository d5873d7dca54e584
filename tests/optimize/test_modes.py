"""A fit changes nothing for other code, and follows its data."""

import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from leafwise.optimize import Problem, least_squares, minimize


def test_fits_that_overlap_leave_the_warnings_alone():
    before, inside, done = list(warnings.filters), threading.Event(), threading.Event()

    def wait(_):
        inside.set()
        done.wait(60)

    def fit(callback):
        minimize(lambda x: (x - 2) ** 4, 0.0, callback=callback)

    # The first fit begins before the second, and also ends before it.
    second = threading.Thread(target=fit, args=(wait,))

    def start_second(_):
        if not inside.is_set():
            second.start()
            inside.wait(60)

    fit(start_second)
    with pytest.raises(RuntimeWarning):
        warnings.warn("overflow encountered", RuntimeWarning, stacklevel=1)
    done.set()
    second.join()
    assert warnings.filters == before


def test_matrix_products_have_the_highest_precision():
    seen = []

    def loss(x):
        seen.append(str(jax.make_jaxpr(jnp.matmul)(x, x)))
        return x @ x

    minimize(loss, jnp.ones(2), x64=False)
    assert "HIGHEST" in seen[-1]


@pytest.mark.parametrize("jac", [None, "2-point"])
@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
def test_a_fit_inside_a_transform_is_refused_whatever_it_reads(transform, jac):
    for residuals in (lambda a, y: a - y, lambda a, _: a - 2):
        with pytest.raises(TypeError, match="Optimistix"):
            transform(
                lambda y, f=residuals: least_squares(lambda a: f(a, y), 1.0, jac=jac)
            )(2.0)


Y = np.arange(8, dtype=np.float32)


def spread(kind):
    mesh = jax.make_mesh((2,), ("rows",), (kind,))
    return mesh, jax.device_put(Y, jax.NamedSharding(mesh, jax.P("rows")))


def with_callback(a, y):
    def checked(a, y):
        if a > 50:
            raise RuntimeError("Too far.")
        return y

    return jnp.sum((a - jax.pure_callback(checked, y, jax.lax.stop_gradient(a), y)) ** 2)


def test_a_fit_runs_on_the_device_of_its_start():
    second = jax.devices()[1]
    start = jax.device_put(jnp.ones(()), second)
    fit = least_squares(lambda a, y: (a - y, jnp.float32(a)), start, (Y,), has_aux=True)
    assert fit.params == 3.5
    assert fit.params.devices() == fit.aux.devices() == {second}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_data(kind):
    mesh, rows = spread(kind)
    with jax.set_mesh(mesh):
        assert least_squares(lambda a, y: a - y, 1.0, (rows,)).x == pytest.approx(3.5)


@pytest.mark.parametrize("x64", [None, True])
def test_a_callback_on_sharded_data(x64):
    rows = spread(AxisType.Auto)[1]
    for loss, args in [(with_callback, (rows,)), (lambda a: with_callback(a, rows), ())]:
        assert minimize(loss, 1.0, args, x64=x64).x == pytest.approx(3.5, rel=1e-12)
        assert np.isnan(Problem(loss, 1.0, args, x64=x64).fun([60.0]))


def test_a_callback_under_a_mesh_is_in_single_precision():
    mesh, rows = spread(AxisType.Auto)
    with jax.set_mesh(mesh):
        for data in (Y, rows):
            assert minimize(with_callback, 1.0, (data,)).x == pytest.approx(3.5)
        with pytest.raises(ValueError, match="jax_enable_x64"):
            minimize(with_callback, 1.0, (rows,), x64=True)
