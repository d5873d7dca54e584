"""What each method of `scipy.optimize.minimize` uses, and its default options."""

from typing import Any, NamedTuple

import numpy as np

from leafwise._core import suggestion

# Above this, the dense matrix of BFGS costs more than it saves.
_MAX_DENSE = 200


class Method(NamedTuple):
    """The needs and abilities of a method."""

    derivatives: tuple[str, ...] = ()
    bounds: bool = False
    constraints: bool = False
    stalled: tuple[int, ...] = ()
    """The statuses with which it gives up because rounding stops its progress."""


METHODS = {
    "nelder-mead": Method(bounds=True),
    "powell": Method(bounds=True),
    "cobyla": Method(bounds=True, constraints=True),
    "cobyqa": Method(bounds=True, constraints=True),
    "cg": Method(("jac",), stalled=(2,)),
    "bfgs": Method(("jac",), stalled=(2,)),
    "l-bfgs-b": Method(("jac",), bounds=True, stalled=(2,)),
    "tnc": Method(("jac",), bounds=True, stalled=(4, 6)),
    "slsqp": Method(("jac",), bounds=True, constraints=True, stalled=(8,)),
    "newton-cg": Method(("jac", "hessp"), stalled=(2,)),
    "trust-ncg": Method(("jac", "hessp"), stalled=(2,)),
    "trust-krylov": Method(("jac", "hessp"), stalled=(2,)),
    "trust-constr": Method(("jac", "hessp"), bounds=True, constraints=True),
    "dogleg": Method(("jac", "hess"), stalled=(2,)),
    "trust-exact": Method(("jac", "hess"), stalled=(2,)),
}
_CUSTOM = Method(("jac", "hess", "hessp"), bounds=True, constraints=True)


def choose(
    method: Any, size: int, *, bounded: str | None, constrained: bool
) -> tuple[Any, Method]:
    """Give the method to use. `bounded` names a bounded entry, if there is one."""
    if callable(method):
        return method, _CUSTOM
    if method is None:
        method = (
            "slsqp"
            if constrained
            else "l-bfgs-b"
            if bounded or size > _MAX_DENSE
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
    return name, METHODS[name]


def default_tolerances(
    name: Any, eps: float, x0: np.ndarray, loss: float, gradient: np.ndarray | None
) -> dict[str, float]:
    """Give tolerances for numbers of spacing `eps`.

    SciPy's are absolute, so each shrinks with a loss, slope or start that is below 1.
    """
    loss_size, x_size = _below_one(loss), _below_one(x0)
    gtol = eps ** (2 / 3) * _below_one(gradient)
    xtol = min(np.sqrt(eps), 1e-5)
    special = {
        "nelder-mead": {"xatol": xtol * x_size, "fatol": np.sqrt(eps) * max(abs(loss), 1)},
        "powell": {"xtol": xtol, "ftol": eps},
        "cobyla": {"tol": 1e-6},
        "cobyqa": {},
        "l-bfgs-b": {"gtol": gtol, "ftol": eps**2 * loss_size},
        "slsqp": {"ftol": eps**0.9 * loss_size},
        "newton-cg": {"xtol": xtol * x_size},
        # Its subproblem solver breaks down on smaller gradients.
        "trust-krylov": {"gtol": max(gtol, 1e-7 * _below_one(gradient))},
        "trust-constr": {"gtol": min(gtol, 1e-8)},
    }
    return {} if callable(name) else special.get(name, {"gtol": gtol})


def default_budget(name: Any, size: int) -> dict[str, int]:
    """Give room for those tolerances where SciPy's default budget is small."""
    budgets = {
        "nelder-mead": {"maxiter": 2000 * size},
        "cobyla": {"maxiter": 2000 * size},
        "slsqp": {"maxiter": 1000},
        "tnc": {"maxfun": 15000},
    }
    return {} if callable(name) else budgets.get(name, {})


def _below_one(values: Any) -> float:
    size = 0.0 if values is None else float(np.abs(values).max())
    return min(size, 1.0) or 1.0
