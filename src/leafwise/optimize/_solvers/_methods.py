"""What each method of `scipy.optimize.minimize` uses, and its default options."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from leafwise._core.traversal import suggestion
from leafwise.optimize._coordinates import MAX_DENSE

# Any other option may be in the user's units.
_WITHOUT_UNITS = frozenset(
    "maxiter maxfev maxfun return_all adaptive maxcor maxls c1 c2 norm "  # noqa: SIM905
    "xrtol eta inexact maxCGit subproblem_maxiter sparse_jacobian factorization_method".split()
)


class Method(NamedTuple):
    """The needs and abilities of a method."""

    derivatives: tuple[str, ...] = ()
    bounds: bool = False
    constraints: bool = False


METHODS = {
    "nelder-mead": Method(bounds=True),
    "powell": Method(bounds=True),
    "cobyla": Method(bounds=True, constraints=True),
    "cobyqa": Method(bounds=True, constraints=True),
    "cg": Method(("jac",)),
    "bfgs": Method(("jac",)),
    "l-bfgs-b": Method(("jac",), bounds=True),
    "tnc": Method(("jac",), bounds=True),
    "slsqp": Method(("jac",), bounds=True, constraints=True),
    "newton-cg": Method(("jac", "hessp")),
    "trust-ncg": Method(("jac", "hessp")),
    "trust-krylov": Method(("jac", "hessp")),
    "trust-constr": Method(("jac", "hessp"), bounds=True, constraints=True),
    "dogleg": Method(("jac", "hess")),
    "trust-exact": Method(("jac", "hess")),
}


def choose(method: Any, size: int, bounded: str | None, constrained: bool) -> Any:
    """Give the method to use. `bounded` names a bounded entry, if there is one."""
    if callable(method):
        return method
    if method is None:
        return (
            "slsqp"
            if constrained
            else "l-bfgs-b"
            if bounded or size > MAX_DENSE
            else "bfgs"
        )
    name = str(method).lower()
    if name not in METHODS:
        raise ValueError(f"minimize has no method {method!r}. {suggestion(name, METHODS)}")
    # SciPy would warn, and then solve another problem.
    if bounded and not METHODS[name].bounds:
        raise ValueError(
            f"{bounded} has bounds, which {method} would ignore. Use L-BFGS-B, or lift "
            "them with bounds=(None, None)."
        )
    if constrained and not METHODS[name].constraints:
        raise ValueError(
            f"{method} would ignore the constraints. Use SLSQP or trust-constr."
        )
    return name


def without_units(options: Mapping[str, Any]) -> dict[str, Any]:
    """Give the options that mean the same in any units. What `disp` prints does not."""
    return {
        key: value
        for key, value in options.items()
        if key in _WITHOUT_UNITS or (key in ("disp", "verbose") and not value)
    }


def default_options(
    name: str, eps: float, size: int, tol: float | None
) -> dict[str, float]:
    """Give tolerances for a problem whose parameters and slopes are near 1, and room for them.

    Where the verdict has a Hessian, its Newton steps supply the last digits. The user's `tol`
    can only tighten these: the verdict would send a solver that stopped early back to work.
    """
    gtol = (
        eps ** (2 / 3)
        if size > MAX_DENSE
        else min(np.sqrt(eps), eps ** (2 / 3) * 300, 3e-5)
    )
    xtol = min(np.sqrt(eps), 1e-5)
    special = {
        "nelder-mead": {"xatol": 100 * xtol, "fatol": np.sqrt(eps)},
        "powell": {"xtol": xtol, "ftol": eps},
        "cobyla": {"tol": 1e-6},
        "cobyqa": {},
        # In single precision, a long tail of steps gains only a few spacings each.
        "l-bfgs-b": {"gtol": gtol, "ftol": 4 * eps if eps > 1e-10 else eps**2},
        "slsqp": {"ftol": eps**0.8},
        "newton-cg": {"xtol": xtol},
        # Its subproblem solver breaks down on smaller gradients.
        "trust-krylov": {"gtol": max(gtol, 1e-7)},
        "trust-constr": {"gtol": min(gtol, 1e-8)},
    }
    budgets = {
        "nelder-mead": {"maxiter": 2000 * size},
        "cobyla": {"maxiter": 2000 * size},
        "slsqp": {"maxiter": min(100 + 20 * size, 1000)},
        "tnc": {"maxfun": 15000},
    }
    tolerances = special.get(name, {"gtol": gtol}).items()
    tightest = np.inf if tol is None else max(tol, eps**2)
    return {key: min(value, tightest) for key, value in tolerances} | budgets.get(name, {})
