"""Sweeps of fits with default settings, and judges that use only NumPy and SciPy.

`python -m tests.optimize.sweeps` prints the counts that the docs give.
"""

import collections
import itertools
import warnings
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from leafwise.optimize import curve_fit, least_squares, minimize
from tests import nist
from tests.optimize.classics import CONSTRAINED, UNCONSTRAINED

VARIANTS = list(itertools.product((0, 1), (False, True), (False, True)))
"""Which start, whether in far units, and whether with bounds that the solution doesn't touch."""
LOSS_SCALES = (1e-12, 1.0, 1e9)


class Case:
    """One of NIST's problems, with each parameter in a unit from 1e-15 to 1e11."""

    def __init__(self, name, start, far, bounded, seed=0):
        self.name, self.data = name, nist.load(name)
        size = self.data.certified.size
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        self.units = 10.0 ** rng.integers(-15, 12, size) if far else np.ones(size)
        self.start = self.data.starts[start] * self.units
        sign = np.sign(self.start) * (np.sign(self.start) == np.sign(self.data.certified))
        self.low = np.where(bounded & (sign > 0), 0, -np.inf)
        self.high = np.where(bounded & (sign < 0), 0, np.inf)
        self.bounds = scipy.optimize.Bounds(self.low, self.high) if bounded else None

    def model(self, b, x):
        return nist.MODELS[self.name](jnp.stack(list(b)) / self.units, x)

    def residuals(self, b, x, y):
        return self.model(b, x) - y

    def plain_model(self, x, *b):
        with jax.enable_x64(True):
            return np.array(_jitted(self.name)(np.array(b) / self.units, x))

    def plain_residuals(self, b):
        return self.plain_model(self.data.x, *b) - self.data.y

    def cost(self, b):
        return np.sum(self.plain_residuals(b) ** 2)

    def is_right(self, b):
        """Ask for 4 certified digits, of the solution or of one with its terms swapped."""
        b, certified = b / self.units, self.data.certified
        if nist.digits(b, certified) >= 4:
            return True
        same_curve = abs(self.cost(b * self.units) - self.cost(certified * self.units)) <= (
            1e-6 * self.cost(certified * self.units) + 1e-18
        )
        return (
            same_curve and nist.digits(np.sort(np.abs(b)), np.sort(np.abs(certified))) >= 4
        )

    def can_be_lowered(self, b):
        """Tell whether SciPy, in good units, lowers the cost from `b` by a thousandth."""
        unit = np.where(b == 0, self.units, np.abs(b))
        if not np.isfinite(self.cost(b)):
            return True
        for x_scale in (1.0, "jac"):
            found = scipy.optimize.least_squares(
                lambda z: self.plain_residuals(z * unit),
                np.clip(b, self.low, self.high) / unit,
                "3-point",
                (self.low / unit, self.high / unit),
                x_scale=x_scale,
                ftol=1e-14,
                xtol=1e-14,
                gtol=None,
                max_nfev=500,
            )
            if 2 * found.cost < 0.999 * self.cost(b) - 1e-22:
                return True
        return False


_JITTED = {}


def _jitted(name):
    return _JITTED.setdefault(name, jax.jit(nist.MODELS[name]))


def _scipy_curve_fit(case):
    try:
        x = scipy.optimize.curve_fit(
            case.plain_model,
            case.data.x,
            case.data.y,
            case.start,
            bounds=(case.low, case.high),
        )[0]
    except RuntimeError:
        return scipy.optimize.OptimizeResult(x=case.start, success=False)
    return scipy.optimize.OptimizeResult(x=x, success=True)


SOLVERS = {
    "least_squares": lambda case: least_squares(
        case.residuals, case.start.tolist(), (case.data.x, case.data.y), bounds=case.bounds
    ),
    "curve_fit": lambda case: curve_fit(
        case.model, case.start.tolist(), case.data.x, case.data.y, bounds=case.bounds
    ),
    "minimize": lambda case: minimize(
        lambda *each: jnp.sum(case.residuals(*each) ** 2),
        case.start.tolist(),
        (case.data.x, case.data.y),
        bounds=case.bounds,
    ),
    "SciPy's curve_fit": _scipy_curve_fit,
    "SciPy's least_squares": lambda case: scipy.optimize.least_squares(
        case.plain_residuals, case.start, bounds=(case.low, case.high)
    ),
    "SciPy's minimize": lambda case: scipy.optimize.minimize(
        case.cost, case.start, bounds=case.bounds
    ),
}


def nist_outcome(solver, case):
    """Give "right", "failed", "false" for a false success, or "other" for another minimum."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        fit = SOLVERS[solver](case)
        if not fit.success:
            return "failed"
        if case.is_right(fit.x):
            return "right"
        return "false" if case.can_be_lowered(fit.x) else "other"


def nist_counts(solver, names=tuple(nist.MODELS)):
    cases = (Case(name, *variant) for name in names for variant in VARIANTS)
    return collections.Counter(nist_outcome(solver, case) for case in cases)


def classic_outcome(problem, scale, **options):
    """Judge by the published minima, and by the constraints as NumPy evaluates them."""
    kinds = {"eq": problem.equal, "ineq": problem.positive}
    is_bounded = np.isfinite(problem.low).any() or np.isfinite(problem.high).any()
    fit = minimize(
        lambda x: scale * problem.loss(jnp.stack(x)),
        list(map(float, problem.start)),
        bounds=scipy.optimize.Bounds(problem.low, problem.high) if is_bounded else None,
        constraints=[
            {"type": kind, "fun": lambda x, fun=fun: fun(jnp.stack(x))}
            for kind, fun in kinds.items()
            if fun
        ],
        **options,
    )
    if not fit.success:
        return "failed"
    with jax.enable_x64(True):
        loss = float(problem.loss(fit.x))
        equal, positive = (np.array(fun(fit.x) if fun else [0.0]) for fun in kinds.values())
    if np.abs(equal).max() > 1e-6 or positive.min() < -1e-6:
        return "false"
    is_near = [
        abs(loss - f) <= 1e-6 * abs(f) + 1e-12 for f in (problem.least, *problem.others)
    ]
    return "right" if is_near[0] else "other" if any(is_near) else "false"


def classic_counts(problems):
    pairs = itertools.product(problems.values(), LOSS_SCALES)
    return collections.Counter(itertools.starmap(classic_outcome, pairs))


if __name__ == "__main__":
    for each in SOLVERS:
        print("NIST,", each, dict(nist_counts(each)), flush=True)
    print("unconstrained", dict(classic_counts(UNCONSTRAINED)))
    print("constrained", dict(classic_counts(CONSTRAINED)))
