import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse

from leafwise.optimize import least_squares


def smoothing(size):
    y = np.sin(np.linspace(0, 6, size)) + 0.1 * np.random.default_rng(0).normal(size=size)

    def residuals(u, xp=jnp):
        return xp.concatenate([xp.sinh(u) - y, 30 * xp.diff(u, 2)])

    bands = scipy.sparse.diags_array(
        [1.0, 1.0, 1.0], offsets=[0, 1, 2], shape=(size - 2, size)
    )
    return residuals, scipy.sparse.vstack([scipy.sparse.eye_array(size), bands])


@pytest.mark.parametrize(
    "options", [{}, {"bounds": (-0.5, 0.7)}, {"loss": "huber", "f_scale": 0.1}]
)
def test_a_pattern_changes_no_answer(options):
    residuals, pattern = smoothing(16)
    sparse = least_squares(residuals, np.zeros(16), jac_sparsity=pattern, **options)
    dense = least_squares(residuals, np.zeros(16), **options)
    assert sparse.success
    assert scipy.sparse.issparse(sparse.jac)
    np.testing.assert_allclose(sparse.x, dense.x, atol=1e-6)
    np.testing.assert_allclose(sparse.cov, dense.cov, atol=1e-5 * dense.cov.max())
    np.testing.assert_allclose(sparse.stderr, dense.stderr, rtol=1e-4)
    assert sparse.propagate(jnp.mean) == pytest.approx(
        dense.propagate(jnp.mean), rel=1e-4, abs=1e-7
    )


def test_a_large_covariance_is_computed_when_it_is_read():
    residuals, pattern = smoothing(510)
    fit = least_squares(residuals, np.zeros(510), jac_sparsity=pattern)
    theirs = scipy.optimize.least_squares(
        residuals, fit.x, jac_sparsity=pattern, args=(np,)
    )
    assert fit.success
    assert fit.cost <= theirs.cost * (1 + 1e-12)
    assert not fit.keys() & {"cov", "stderr", "corr"}
    jacobian = theirs.jac.toarray()
    expected = np.linalg.inv(jacobian.T @ jacobian) * 2 * theirs.cost / 508
    np.testing.assert_allclose(fit.stderr, np.sqrt(np.diag(expected)), rtol=1e-4)
    assert "cov" not in fit
    np.testing.assert_allclose(pickle.loads(pickle.dumps(fit)).cov, expected, atol=1e-8)


def test_a_column_for_every_group_and_an_undetermined_parameter():
    matrix = np.random.default_rng(1).normal(size=(90, 70))
    matrix[:, 3] = 0
    fit = least_squares(lambda u: matrix @ u - 1, np.ones(70), jac_sparsity=matrix != 0)
    np.testing.assert_allclose(
        matrix @ fit.x, matrix @ np.linalg.lstsq(matrix, np.ones(90))[0]
    )
    assert np.flatnonzero(np.isinf(fit.stderr)).tolist() == [3]


@pytest.mark.parametrize(
    ("pattern", "options", "message"),
    [
        ("nonsense", {}, r"jac_sparsity is 'nonsense'.*\(18, 10\)"),
        (np.ones((10, 10)), {}, r"of shape \(10, 10\)"),
        (np.eye(18, 10), {}, "lacks an entry in row 10"),
        (np.ones((18, 10)), {"method": "lm"}, "lm would ignore"),
    ],
)
def test_errors(pattern, options, message):
    with pytest.raises(ValueError, match=message):
        least_squares(smoothing(10)[0], np.zeros(10), jac_sparsity=pattern, **options)
