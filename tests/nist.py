"""NIST's nonlinear regression problems, read from the shared folder."""

import re
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import SHARED


def _rational(b, x, split):
    return jnp.polyval(b[:split][::-1], x) / (1 + x * jnp.polyval(b[split:][::-1], x))


def _saturation(b, x):
    return b[0] * (1 - jnp.exp(-b[1] * x))


def _chwirut(b, x):
    return jnp.exp(-b[0] * x) / (b[1] + b[2] * x)


def _gauss(b, x):
    peaks = sum(b[i] * jnp.exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))
    return b[0] * jnp.exp(-b[1] * x) + peaks


def _lanczos(b, x):
    return sum(b[i] * jnp.exp(-b[i + 1] * x) for i in (0, 2, 4))


MODELS = {
    "BoxBOD": _saturation,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "Eckerle4": lambda b, x: b[0] / b[1] * jnp.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": _gauss,
    "Gauss2": _gauss,
    "Kirby2": lambda b, x: _rational(b, x, 3),
    "Lanczos1": _lanczos,
    "Lanczos3": _lanczos,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH17": lambda b, x: b[0] + b[1] * jnp.exp(-x * b[3]) + b[2] * jnp.exp(-x * b[4]),
    "Misra1a": _saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / jnp.pi,
    "Thurber": lambda b, x: _rational(b, x, 4),
}


class Dataset(NamedTuple):
    starts: np.ndarray
    certified: np.ndarray
    deviations: np.ndarray
    x: np.ndarray
    y: np.ndarray


def load(name):
    file = SHARED / "nist" / f"{name}.dat"
    if not file.exists():
        pytest.skip("the NIST data are not in ../shared/nist")
    lines = file.read_text().splitlines()
    rows = np.array(
        [line.split()[2:] for line in lines[40:60] if re.match(r" *b\d+ =", line)], float
    ).T
    y, x = np.loadtxt(lines[60:], unpack=True)
    return Dataset(rows[:2], rows[2], rows[3], x, y)


def digits(found, certified):
    """Count the correct digits of the worst entry."""
    return -np.log10(max(np.max(np.abs(np.asarray(found) / certified - 1)), 1e-16))
