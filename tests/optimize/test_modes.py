"""A fit changes nothing for other code, and follows its data."""

import threading
import warnings

import jax
import jax.numpy as jnp
import pytest

from leafwise.optimize import minimize
from tests.support import run_python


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


def test_several_devices():
    run_python("""
        import jax, jax.numpy as jnp, numpy as np
        jax.config.update("jax_num_cpu_devices", 2)
        from leafwise.optimize import Problem, least_squares, minimize

        y, second = np.arange(8, dtype=np.float32), jax.devices()[1]
        start = jax.device_put(jnp.ones(()), second)
        fit = least_squares(lambda a, y: (a - y, jnp.float32(a)), start, (y,), has_aux=True)
        assert fit.params == 3.5 and fit.params.devices() == fit.aux.devices() == {second}

        def noisy(a, y):
            jax.debug.callback(lambda _: None, a)
            shape = jax.ShapeDtypeStruct(y.shape, y.dtype)
            return jnp.sum((a - jax.pure_callback(np.abs, shape, y)) ** 2)

        for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
            mesh = jax.make_mesh((2,), ("rows",), (kind,))
            rows = jax.device_put(y, jax.NamedSharding(mesh, jax.P("rows")))
            with jax.set_mesh(mesh):
                assert np.isclose(least_squares(lambda a, y: a - y, 1.0, (rows,)).params, 3.5)
            if kind == jax.sharding.AxisType.Auto:
                for loss, args in [(noisy, (rows,)), (lambda a: noisy(a, rows), ())]:
                    fit = minimize(loss, 1.0, args, callback=lambda _: None)
                    assert np.isclose(fit.params, 3.5)
    """)
