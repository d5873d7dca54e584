import numpy as np
import pytest

import leafwise as lw
from examples import fit
from tests import nist


@lw.frozen
class Curve:
    b: np.ndarray
    name: str = lw.static()

    def __call__(self, x):
        return nist.MODELS[self.name](self.b, x)


def spectrum(b):
    return fit.Spectrum(b[0], b[1], [fit.Peak(*b[2:5]), fit.Peak(*b[5:8])])


@pytest.mark.parametrize("name", ["Misra1a", "Thurber", "Gauss1"])
def test_the_fit_through_ravel_reaches_six_certified_digits(name, x64):
    data = nist.load(name)
    for values in data.starts:
        start = spectrum(values) if name == "Gauss1" else Curve(values, name)
        fitted = fit.fit_through_ravel(start, data.x, data.y)
        assert nist.digits(lw.ravel(fitted)[0], data.certified) >= 6


def test_main(capsys):
    fit.main()
    printed = capsys.readouterr().out
    [center] = [
        line for line in printed.splitlines() if line.startswith(".peaks[1].center")
    ]
    assert float(center.split()[1]) == pytest.approx(180, abs=0.5)
    assert "agrees: True" in printed
