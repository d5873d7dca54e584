import numpy as np
import scipy.stats

from leafwise.optimize import curve_fit, least_squares
from tests.optimize.errors.decay import START, T, Y, decay


class TestSummary:
    def test_goodness_and_strong_correlations(self):
        found = curve_fit(decay, START, T, Y, 0.12, absolute_sigma=True)
        text = found.summary()
        assert f"chi2 = {found.chi2:.6g} for 11 degrees of freedom" in text
        assert f"p = {scipy.stats.chi2.sf(found.chi2, 11):.2g}" in text
        assert f"correlation(['c'], ['tau']) = {found.corr[1, 2]:+.3f}" in text
        assert text.count("correlation(") == np.sum(np.triu(abs(found.corr), 1) >= 0.5)

    def test_names_stay_text_in_a_notebook(self):
        names = "<script>x</script>", "$a&b$"
        found = curve_fit(
            lambda p, t: p[names[0]] * t + p[names[1]], dict.fromkeys(names, 1.0), T, Y
        )
        html = found.summary()._repr_html_()
        assert html == found._repr_html_()
        assert "<table>" in html
        assert "<script>" not in html
        assert html.count("&lt;script&gt;") == 2

    def test_a_tiny_value_is_not_at_its_bound(self):
        y = 8e-10 + 1e-11 * np.sin(np.arange(11))
        assert (
            "bound" not in least_squares(lambda c: c - y, 1e-9, bounds=(0, None)).summary()
        )

    def test_a_failed_fit_shows_no_errors(self):
        found = curve_fit(decay, START, T, Y, max_nfev=1)
        lines = found.summary().splitlines()
        assert [len(line.split()) for line in lines[2:5]] == [2, 2, 2]
        assert "correlation" not in found.summary()
        assert lines[-1].startswith("NOT converged")
