import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from leafwise.optimize import curve_fit, least_squares, minimize, root
from tests.optimize.errors.decay import (
    START,
    T,
    Y,
    decay,
    fitted,
)
from tests.support import run_python


def test_without_errordef_the_errors_say_what_to_pass():
    for found in (minimize(jnp.square, 1.0), root(jnp.sin, 0.5)):
        assert not hasattr(found, "cov")
        for read in (
            lambda f: f.stderr,
            lambda f: f.propagate(abs),
            lambda f: f.interval(True),
        ):
            with pytest.raises((AttributeError, ValueError), match=r"errordef=0\.5"):
                read(found)
    with pytest.raises(ValueError, match="errordef"):
        minimize(jnp.square, 1.0, errordef=-1)


def test_a_result_of_a_lambda_pickles_with_its_errors(tmp_path):
    tie = lambda p: {**p, "c": p["a"] / 5}  # noqa: E731
    found = curve_fit(lambda p, t: decay(p, t), START, T, Y, tie=tie)
    stored = pickle.dumps(found)
    assert b"leafwise.optimize._" not in stored
    (tmp_path / "fit").write_bytes(stored)
    error = found.propagate(lambda p: p["c"] * p["tau"])[1]
    run_python(f"""
        import pathlib, pickle
        fit = pickle.loads(pathlib.Path({str(tmp_path / "fit")!r}).read_bytes())
        assert fit.summary() == {str(found.summary())!r}
        assert abs(fit.propagate(lambda p: p["c"] * p["tau"])[1] / {error} - 1) < 1e-12
    """)
    with pytest.raises(ValueError, match="Fit again"):
        pickle.loads(stored).interval(True)
    for other in (copy.copy(found), copy.deepcopy(found)):
        assert other.interval(lambda p: p["a"]) == found.interval(lambda p: p["a"])


def test_a_stored_fit_of_a_numpy_model_still_propagates():
    fit = fitted("2-point")
    model = functools.partial(decay, xp=np)
    stored = pickle.loads(pickle.dumps(fit))
    np.testing.assert_array_equal(stored.propagate(model, T), fit.propagate(model, T))
    assert (stored.summary(), stored.stderr) == (fit.summary(), fit.stderr)


@pytest.mark.parametrize("jac", [None, "2-point"])
def test_each_error_has_the_precision_of_its_leaf(jac):
    start = {"a": jnp.float32(2), "tau": 1.0, "c": np.array(0.3, np.float32)}
    fit = curve_fit(functools.partial(decay, xp=np if jac else jnp), start, T, Y, jac=jac)
    for tree in (fit.params, fit.stderr):
        assert [leaf.dtype for leaf in tree.values()] == [
            np.float32,
            np.float64,
            np.float32,
        ]
        assert isinstance(tree["a"], jax.Array)
    assert fit.stderr["tau"] == pytest.approx(fitted().stderr["tau"], rel=1e-4)


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_the_late_fields_of_a_large_fit_are_stored(protocol):
    y, eye = np.sin(np.arange(1200.0)).reshape(2, 600), scipy.sparse.eye_array(600)
    pattern = scipy.sparse.vstack([eye, eye])
    fit = least_squares(lambda u: u - y, np.ones(600), jac_sparsity=pattern)
    stored = pickle.loads(pickle.dumps(fit, protocol))
    variance = np.mean(y.var(axis=0))
    np.testing.assert_allclose(stored.stderr, variance**0.5)
    np.testing.assert_allclose(stored.cov, variance * np.eye(600), atol=1e-12)
    assert (stored.names[599], stored.dof) == ("[599]", 600)
