import numpy as np
import pytest

pytest.importorskip("blackjax")
sklearn_mixture = pytest.importorskip("sklearn.mixture")

from examples import mixture  # noqa: E402


def test_all_three_agree_with_scikit_learn(capsys):
    best, trained, draws = mixture.main()
    assert best.success, best.message
    assert ".covariances[1,0,1]" in capsys.readouterr().out

    start, points = mixture.problem()
    theirs = sklearn_mixture.GaussianMixture(
        2, tol=1e-12, reg_covar=0, means_init=np.asarray(start.means), random_state=0
    ).fit(points)
    for name in ("weights", "means", "covariances"):
        known, error = getattr(theirs, f"{name}_"), np.asarray(getattr(best.stderr, name))
        np.testing.assert_allclose(getattr(best.params, name), known, atol=1e-5)
        np.testing.assert_allclose(getattr(trained, name), known, atol=1e-3)
        # With this many points, the posterior is nearly the Gaussian of the fit's errors.
        drawn = np.asarray(getattr(draws, name))
        assert (abs(drawn.mean(axis=0) - known) < error).all()
        np.testing.assert_allclose(drawn.std(axis=0), error, rtol=0.25)
