"""Fits. Each function prepares one contender's job at a size."""

import itertools
import math
import multiprocessing
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import scipy.optimize
import scipy.sparse
from jax.experimental.compilation_cache import compilation_cache
from jax.flatten_util import ravel_pytree

from benchmarks.harness import Job
from benchmarks.libraries import OURS
from leafwise import optimize
from tests.optimize.classics import CONSTRAINED, UNCONSTRAINED

LMFIT = "lmfit"
SCIPY = "SciPy"
CONVERGED = "SciPy, with gtol=0"
SAMPLE = "SciPy, on the first 100"

CLASSICS = UNCONSTRAINED | CONSTRAINED

_X = np.linspace(-5, 5, 100)
_START = {"height": 2.0, "centre": 0.5, "width": 1.5, "floor": 0.2}


def _peak(p: Any, x: Any, xp: Any = jnp) -> Any:
    return p["height"] * xp.exp(-0.5 * ((x - p["centre"]) / p["width"]) ** 2) + p["floor"]


def _numpy_peak(x: Any, height: Any, centre: Any, width: Any, floor: Any) -> Any:
    return height * np.exp(-0.5 * ((x - centre) / width) ** 2) + floor


def _spectra(count: int, floor: float = 0.5) -> np.ndarray:
    """Give noisy peaks of one width. The first rows are the same for any `count`."""
    height, centre = np.random.default_rng(0).uniform((2, -1), (4, 1), (count, 2)).T
    noise = np.random.default_rng(1).normal(0, 0.1, (count, _X.size))
    return _numpy_peak(_X, height[:, None], centre[:, None], 1.2, floor) + noise


def _fitter(contender: str, *, fresh: bool = False, jac: str | None = None) -> Any:
    """Give a function from a spectrum, or for leafwise several, to values and errors."""
    model, scheme = lmfit.Model(_numpy_peak), {"jac": jac} if jac else {}

    def ours(y: np.ndarray, **options: Any) -> list[Any]:
        function = (lambda p, x: _peak(p, x)) if fresh else _peak
        function = (lambda p, x: _peak(p, x, np)) if jac else function
        fit = optimize.curve_fit(function, _START, _X, y, **scheme, **options)
        if not np.all(fit.success):
            raise RuntimeError("A fit failed.")
        return [[each[name] for name in _START] for each in (fit.params, fit.stderr)]

    def with_lmfit(y: np.ndarray) -> list[Any]:
        found = (lmfit.Model(_numpy_peak) if fresh else model).fit(y, x=_X, **_START).params
        return [[found[k].value for k in _START], [found[k].stderr for k in _START]]

    def with_scipy(y: np.ndarray) -> list[Any]:
        values, cov = scipy.optimize.curve_fit(_numpy_peak, _X, y, list(_START.values()))
        return [values, np.sqrt(np.diag(cov))]

    return {OURS: ours, LMFIT: with_lmfit}.get(contender, with_scipy)


def one_fit(contender: str, _: int, **options: Any) -> Job:
    fit, spectra = _fitter(contender, **options), itertools.cycle(_spectra(4))
    return Job(lambda: jax.block_until_ready(fit(next(spectra))), list)


def _use_cache(folder: str) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # JAX looks for a folder only at its first compilation.


def _fill_cache(folder: str) -> None:
    _use_cache(folder)
    one_fit(OURS, 0).run()


def cached_fit(contender: str, _: int) -> Job:
    """Do one small fit that an earlier process has left in JAX's cache on disk."""
    job = one_fit(contender, 0)
    if contender != OURS:
        return job
    folder = tempfile.TemporaryDirectory()
    earlier = multiprocessing.get_context("spawn").Process(
        target=_fill_cache, args=(folder.name,)
    )
    earlier.start()
    earlier.join()
    if earlier.exitcode:
        raise RuntimeError("The process that fills the cache failed.")
    _use_cache(folder.name)

    def answer(result: list[Any]) -> list[Any]:
        folder.cleanup()  # Only the first call reads it.
        return result

    return Job(job.run, answer)


def many_fits(contender: str, count: int, *, checked: int | None = None) -> Job:
    fit = _fitter(contender)
    spectra = _spectra(min(count, 100) if contender == SAMPLE else count)

    def run() -> Any:
        if contender == OURS:
            return np.array(fit(spectra, in_axes=(None, None, 0)))
        return np.moveaxis([fit(y) for y in spectra], 0, -1)

    def answer(result: np.ndarray) -> list[np.ndarray]:
        values, errors = result[..., :checked]
        width = list(_START).index("width")
        values[width] = abs(values[width])  # Either sign gives the same peak.
        return [values, errors]

    return Job(run, answer)


def global_fit(contender: str, sets: int) -> Job:
    """Fit a height and a centre to each data set, and one width to all."""
    y = _spectra(sets, floor=0)
    start = {"centre": np.full((sets, 1), 0.5), "height": np.full((sets, 1), 2.0)}

    def model(p: Any, x: Any) -> Any:
        return _peak(p | {"floor": 0}, x)

    def ours() -> list[Any]:
        fit = optimize.curve_fit(model, start | {"width": 1.5}, _X, y)
        return jax.block_until_ready([fit.params, fit.stderr])

    names = {kind: [f"{kind}{n}" for n in range(sets)] for kind in start}
    parameters = lmfit.create_params(
        **{name: start[kind][0, 0] for kind in start for name in names[kind]}, width=1.5
    )

    def residual(p: Any) -> np.ndarray:
        centre, height = (np.array([[p[k].value] for k in names[kind]]) for kind in start)
        return (_numpy_peak(_X, height, centre, p["width"].value, 0) - y).ravel()

    def with_lmfit() -> list[Any]:
        found = lmfit.minimize(residual, parameters).params.values()
        return [[each.value for each in found], [each.stderr for each in found]]

    return Job(ours if contender == OURS else with_lmfit, list)


def sparse_fit(contender: str, unknowns: int) -> Job:
    """Solve Bratu's equation on a square grid, as a least-squares problem."""
    side = math.isqrt(unknowns)
    line = scipy.sparse.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(side, side))
    pattern = scipy.sparse.kronsum(line, line)
    xp, solver = (jnp, optimize) if contender == OURS else (np, scipy.optimize)

    def residual(x: Any) -> Any:
        u = xp.pad(x.reshape(side, side), 1)
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return (around.ravel() - 4 * x) * (side + 1) ** 2 + 3 * xp.exp(x)

    start = np.zeros(side**2)
    return Job(lambda: solver.least_squares(residual, start, jac_sparsity=pattern).x)


def classic_fit(contender: str, _: int, *, name: str) -> Job:
    """Minimize a classic test problem in double precision, each side with its defaults.

    Both get the same jitted functions. The answer is whether the loss is at a known minimum.
    """
    jax.config.update("jax_enable_x64", True)
    problem = CLASSICS[name]
    start, loss = np.array(problem.start, float), jax.jit(problem.loss)
    kinds = {"eq": problem.equal, "ineq": problem.positive}
    limits = {
        kind: jax.jit(lambda x, fun=fun: jnp.stack(fun(x)))
        for kind, fun in kinds.items()
        if fun
    }
    is_bounded = np.isfinite(problem.low).any() or np.isfinite(problem.high).any()
    bounds = scipy.optimize.Bounds(problem.low, problem.high) if is_bounded else None
    constraints = [{"type": kind, "fun": fun} for kind, fun in limits.items()]

    def ours() -> Any:
        return optimize.minimize(loss, start, bounds=bounds, constraints=constraints)

    def on_host(function: Any) -> Any:
        return lambda x: np.asarray(function(x))

    both = jax.jit(jax.value_and_grad(loss))
    with_slopes = [
        {"type": kind, "fun": on_host(fun), "jac": on_host(jax.jit(jax.jacrev(fun)))}
        for kind, fun in limits.items()
    ]

    def with_scipy() -> Any:
        return scipy.optimize.minimize(
            lambda x: [np.asarray(each) for each in both(x)],
            start,
            jac=True,
            bounds=bounds,
            constraints=with_slopes,
        )

    def answer(fit: Any) -> list[Any]:
        known = problem.least, *problem.others
        return [np.isclose(fit.fun, known, rtol=1e-3, atol=1e-3).any()]

    return Job(ours if contender == OURS else with_scipy, answer)


def network_fit(contender: str, width: int) -> Job:
    """Train one hidden layer in float32 until L-BFGS-B stops. The answer is the loss."""
    rng = np.random.default_rng(0)
    shapes = [(width, width), (width,), (width, 32), (32,), (128, width), (width, 32)]
    *start, x, truth = (np.float32(rng.normal(0, width**-0.5, shape)) for shape in shapes)
    start, x = jax.device_put(start), x * width**0.5
    y = np.tanh(x @ truth)

    def loss(p: list[jax.Array]) -> jax.Array:
        error = jnp.tanh(x @ p[0] + p[1]) @ p[2] + p[3] - y
        return jnp.mean(error**2) + 1e-3 * sum(jnp.sum(leaf**2) for leaf in p)

    vector, unravel = ravel_pytree(start)
    jitted = jax.jit(jax.value_and_grad(lambda vector: loss(unravel(vector))))

    def with_scipy() -> Any:
        return scipy.optimize.minimize(
            lambda v: [np.asarray(each, float) for each in jitted(v)],
            np.asarray(vector, float),
            jac=True,
            method="L-BFGS-B",
            # By default it stops half a percent above the loss that leafwise reaches.
            options={"gtol": 0} if contender == CONVERGED else {},
        )

    def ours() -> Any:
        return optimize.minimize(loss, start, method="L-BFGS-B")

    return Job(ours if contender == OURS else with_scipy, lambda fit: [fit.fun])
