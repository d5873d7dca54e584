"""Judge where one of SciPy's solvers ends, with nothing of a fit around it."""

import collections
import functools

import jax
import numpy as np
import scipy.optimize

from leafwise.optimize._verdict import Constraints, Loss, Problem, Squares, judge

Constraint = collections.namedtuple("Constraint", "value jacobian low high")


@functools.cache
def _compiled(fun):
    return jax.jit(lambda p: (fun(p), jax.jacfwd(fun)(p)))


def scaled(fun, units, factor, dtype):
    """Give the function and its derivative in other units, as NumPy functions."""

    @functools.lru_cache(4)
    def both(key):
        with jax.enable_x64(dtype is float):
            found = _compiled(fun)((np.frombuffer(key) / units).astype(dtype))
        value, slope = (factor * np.array(each, float) for each in found)
        return value, slope / units

    return lambda x: both(x.tobytes())[0], lambda x: both(x.tobytes())[1]


def names(mask):
    return ", ".join(f"[{at}]" for at in np.flatnonzero(mask))


def _solve(objective, x, unit, bounds, constraints):
    size = abs(objective.value(x)) or 1.0
    bounds = scipy.optimize.Bounds(*(bounds / unit))
    if isinstance(objective, Squares):
        found = scipy.optimize.least_squares(
            lambda z: objective.residuals(z * unit) / size**0.5,
            x / unit,
            lambda z: np.nan_to_num(objective.jacobian(z * unit)) * unit / size**0.5,
            bounds,
            ftol=1e-12,
            gtol=1e-15,
            max_nfev=50 * x.size,
        )
        return found.x * unit
    limits = [
        {
            "type": "eq" if each.high == 0 else "ineq",
            "fun": lambda z, each=each: each.value(z * unit),
            "jac": lambda z, each=each: each.jacobian(z * unit) * unit,
        }
        for each in constraints
    ]
    found = scipy.optimize.minimize(
        lambda z: np.nan_to_num(objective.value(z * unit) / size, nan=1e10),
        x / unit,
        jac=lambda z: np.nan_to_num(objective.gradient(z * unit) * unit / size),
        method="SLSQP" if limits else "L-BFGS-B",
        bounds=bounds,
        constraints=limits,
        tol=1e-10,
        options={"maxiter": 200},
    )
    return found.x * unit


@np.errstate(all="ignore")
def judged(problem, seed=0, dtype=float, *, as_loss=False):
    """Give the verdict and its loss. A seed other than 0 picks far units."""
    powers = np.random.default_rng(seed).integers(-12, 12, len(problem.start) + 1)
    *units, factor = 10.0 ** (powers * bool(seed))
    units, eps = np.array(units), float(np.finfo(dtype).eps)
    x = start = units * problem.start
    value, slope = scaled(problem.fun, units, factor, dtype)
    objective = Loss(value, slope, eps)
    if np.ndim(value(x)):
        objective, factor = Squares(value, slope, eps), factor**2 / 2
        objective = Loss(objective.value, objective.gradient, eps) if as_loss else objective
    constraints = []
    for fun, high in ((problem.equal, 0.0), (problem.positive, np.inf)):
        if fun:
            gap, normal = scaled(fun, units, np.ones(1), dtype)
            rows = lambda x, normal=normal: normal(x)[None]  # noqa: E731
            constraints.append(Constraint(gap, rows, np.zeros(1), np.full(1, high)))
    bounds = np.array([units * problem.low, units * problem.high])
    unit = np.where(start == 0, units, np.abs(start))
    for _ in range(8):
        x = _solve(objective, x, np.where(x == 0, unit, np.abs(x)), bounds, constraints)
        limits = Constraints(constraints) if constraints else None
        verdict = judge(Problem(objective, start, unit, names, *bounds, limits), x)
        x = verdict.x
        if not verdict.retry:
            break
    return verdict, objective.value(x) / factor
