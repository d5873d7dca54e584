"""What each method of `scipy.optimize.minimize` uses, and its default options."""

from typing import Any, NamedTuple

import numpy as np

from leafwise._core.traversal import suggestion
from leafwise.optimize._coordinates import MAX_DENSE
from leafwise.optimize._objective import Objective


class Method(NamedTuple):
    """The needs and abilities of a method."""

    derivatives: tuple[str, ...] = ()
    bounds: bool = False
    constraints: bool = False


METHODS = {
    **dict.fromkeys(["nelder-mead", "powell"], Method(bounds=True)),
    **dict.fromkeys(["cobyla", "cobyqa"], Method(bounds=True, constraints=True)),
    **dict.fromkeys(["cg", "bfgs"], Method(("jac",))),
    **dict.fromkeys(["l-bfgs-b", "tnc"], Method(("jac",), bounds=True)),
    **dict.fromkeys(["newton-cg", "trust-ncg", "trust-krylov"], Method(("jac", "hessp"))),
    **dict.fromkeys(["dogleg", "trust-exact"], Method(("jac", "hess"))),
    "slsqp": Method(("jac",), bounds=True, constraints=True),
    "trust-constr": Method(("jac", "hessp"), bounds=True, constraints=True),
}
_CUSTOM = Method(("jac", "hess", "hessp"), bounds=True, constraints=True)


def choose(method: Any, objective: Objective) -> tuple[Any, Method]:
    """Give the method to use. Refuse one that would ignore a part of the problem."""
    bounded = np.isfinite(objective.low) | np.isfinite(objective.high)
    if callable(method):
        return method, _CUSTOM
    default = "l-bfgs-b" if bounded.any() or bounded.size > MAX_DENSE else "bfgs"
    name = str(method or ("slsqp" if objective.constraints else default)).lower()
    if name not in METHODS:
        raise ValueError(f"minimize has no method {method!r}. {suggestion(name, METHODS)}")
    # SciPy would warn, and then solve another problem.
    if bounded.any() and not METHODS[name].bounds:
        raise ValueError(
            f"{objective.function.coordinates.first_name(bounded)} has bounds, which {method} "
            "would ignore. Use L-BFGS-B, or lift them with bounds=(None, None)."
        )
    if objective.constraints and not METHODS[name].constraints:
        raise ValueError(f"{method} would ignore constraints. Use SLSQP or trust-constr.")
    return name, METHODS[name]


def default_options(name: str, eps: float, size: int, tol: Any) -> dict[str, float]:
    """Give tolerances for a problem whose parameters and slopes are near 1, and room for them.

    They ask for half the digits, and the verdict's Newton steps supply the rest. The user's
    `tol` can only tighten them: the verdict would send a solver that stopped early back to work.
    """
    gtol, xtol = eps**0.5, min(eps**0.5, 1e-5)
    tolerances = {
        "nelder-mead": {"xatol": 100 * xtol, "fatol": eps**0.5},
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
    }.get(name, {"gtol": gtol})
    budgets = {
        "nelder-mead": {"maxiter": 2000 * size},
        "cobyla": {"maxiter": 2000 * size},
        "slsqp": {"maxiter": min(100 + 20 * size, 1000)},
        "tnc": {"maxfun": 15000},
    }.get(name, {})
    tightest = np.inf if tol is None else max(tol, eps**2)
    return {key: min(value, tightest) for key, value in tolerances.items()} | budgets
