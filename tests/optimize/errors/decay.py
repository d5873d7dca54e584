"""One small fit that the tests of errors share, so that it is compiled once."""

import functools

import jax.numpy as jnp
import lmfit
import numpy as np

import leafwise as lw
from leafwise.optimize import curve_fit, minimize

T = np.linspace(0, 3, 14)
Y = 2.5 * np.exp(-T / 0.9) + 0.5 + 0.12 * np.random.default_rng(1).normal(size=T.size)
START = {"a": 2.0, "tau": 1.0, "c": 0.3}


def decay(p, t, xp=jnp):
    return p["a"] * xp.exp(-t / p["tau"]) + p["c"]


@functools.cache
def fitted(jac=None):
    model = functools.partial(decay, xp=np if jac else jnp)
    return curve_fit(model, START, T, Y, 0.12, jac=jac)


@functools.cache
def lmfits():
    model = lmfit.Model(lambda t, a, tau, c: a * np.exp(-t / tau) + c)
    options = {"xtol": 1e-13, "ftol": 1e-13}
    return model.fit(Y, t=T, weights=np.full(T.size, 1 / 0.12), fit_kws=options, **START)


@lw.frozen
class Shares:
    weights: np.ndarray = lw.array(domain=lw.domains.simplex)


def multinomial(p, counts):
    return -jnp.sum(counts * jnp.log(jnp.where(counts > 0, p.weights, 1)))


def shares_of(*counts):
    start = Shares(np.full(len(counts), 1 / len(counts)))
    return minimize(multinomial, start, (np.array(counts, float),), errordef=0.5)


def assert_covers(covers, level, *, or_more=False):
    """Check a share of successes against `level`, within three errors of sampling."""
    excess = (np.mean(covers) - level) / (level * (1 - level) / len(covers)) ** 0.5
    assert -3 < excess < (np.inf if or_more else 3), np.mean(covers)
