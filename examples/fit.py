"""Fit a parameter class to data: in one call, and by hand through `ravel`."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.typing import ArrayLike

import leafwise as lw
from leafwise.optimize import FitResult, curve_fit


@lw.frozen
class Peak:
    """A Gaussian line."""

    height: ArrayLike = lw.array(bounds=(0, None))
    center: ArrayLike
    width: ArrayLike = lw.array(bounds=(0, None))

    def __call__(self, x: ArrayLike) -> jax.Array:
        return self.height * jnp.exp(-(((x - self.center) / self.width) ** 2))


@lw.frozen
class Spectrum:
    """Lines on a decaying background."""

    level: ArrayLike
    decay: ArrayLike
    peaks: list[Peak]
    dark_count: ArrayLike = lw.array(default=0.0, trainable=False)
    unit: str = lw.static(default="nm")

    def __call__(self, x: ArrayLike) -> jax.Array:
        background = self.dark_count + self.level * jnp.exp(-self.decay * x)
        return background + sum(peak(x) for peak in self.peaks)


def residuals(model: Spectrum, x: ArrayLike, y: ArrayLike) -> jax.Array:
    return model(x) - y


def fit_in_one_call(start: Spectrum, x: ArrayLike, y: ArrayLike) -> FitResult:
    return curve_fit(Spectrum.__call__, start, x, y)


def fit_through_ravel(start: Spectrum, x: ArrayLike, y: ArrayLike) -> Spectrum:
    """Do the same with any solver that takes a vector. Any callable pytree will do."""
    vector, structure = lw.ravel(start)

    def misfit(vector: jax.Array) -> jax.Array:
        return residuals(structure.unravel(vector), x, y)

    found = scipy.optimize.least_squares(
        jax.jit(misfit),
        np.asarray(vector, float),
        jac=jax.jit(jax.jacfwd(misfit)),
        bounds=structure.bounds(),
        ftol=1e-15,
        xtol=1e-15,
        gtol=1e-15,
    )
    return structure.unravel(found.x)


def main() -> None:
    truth = Spectrum(100.0, 0.01, [Peak(90.0, 70.0, 20.0), Peak(70.0, 180.0, 15.0)])
    x = np.linspace(0, 250, 250)
    y = truth(x) + np.random.default_rng(0).normal(scale=2.0, size=x.size)
    start = Spectrum(80.0, 0.02, [Peak(50.0, 60.0, 10.0), Peak(50.0, 170.0, 10.0)])

    fit = fit_in_one_call(start, x, y)
    print(fit.summary())
    by_hand = fit_through_ravel(start, x, y)
    # `curve_fit` gives doubles and `unravel` JAX's float32, so compare the values alone.
    agrees = np.allclose(lw.ravel(by_hand)[0], fit.x, rtol=1e-3, atol=0)
    print("The fit through ravel agrees:", agrees)


if __name__ == "__main__":
    main()
