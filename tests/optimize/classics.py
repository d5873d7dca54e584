"""Classic test problems, written from their formulas.

The unconstrained ones are in Moré, Garbow and Hillstrom (1981), and the constrained ones in
Hock and Schittkowski (1981), whose numbers they carry. Each lists its known local minima.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np


class Classic(NamedTuple):
    loss: object
    start: tuple
    least: float
    equal: object = None
    positive: object = None
    low: object = -np.inf
    high: object = np.inf
    others: tuple = ()


def squares(residuals):
    return lambda x: sum(jnp.sum(each**2) for each in residuals(x))


def helix(x):
    angle = jnp.arctan(x[1] / x[0]) / (2 * np.pi) + 0.5 * (x[0] < 0)
    return 10 * (x[2] - 10 * angle), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2]


def wood(x):
    return (
        100 * (x[1] - x[0] ** 2) ** 2
        + (1 - x[0]) ** 2
        + 90 * (x[3] - x[2] ** 2) ** 2
        + (1 - x[2]) ** 2
        + 10 * (x[1] + x[3] - 2) ** 2
        + 0.1 * (x[1] - x[3]) ** 2
    )


def box(x):
    t = 0.1 * np.arange(1, 11)
    return [jnp.exp(-t * x[0]) - jnp.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))]


def brown_dennis(x):
    t = np.arange(1, 21) / 5
    return [(x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2]


def jennrich_sampson(x):
    i = np.arange(1.0, 11)
    return [2 + 2 * i - jnp.exp(i * x[0]) - jnp.exp(i * x[1])]


def variably_dimensioned(x):
    total = jnp.sum(np.arange(1.0, 11) * (x - 1))
    return x - 1, total, total**2


def rosenbrock(x):
    return 10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]


UNCONSTRAINED = {
    "Rosenbrock": Classic(squares(rosenbrock), (-1.2, 1), 0),
    "extended Rosenbrock": Classic(squares(rosenbrock), (-1.2, 1) * 10, 0),
    "Freudenstein and Roth": Classic(
        squares(
            lambda x: (
                -13 + x[0] + ((5 - x[1]) * x[1] - 2) * x[1],
                -29 + x[0] + ((x[1] + 1) * x[1] - 14) * x[1],
            )
        ),
        (0.5, -2),
        0,
        others=(48.98425368,),
    ),
    "Powell badly scaled": Classic(
        squares(
            lambda x: (1e4 * x[0] * x[1] - 1, jnp.exp(-x[0]) + jnp.exp(-x[1]) - 1.0001)
        ),
        (0, 1),
        0,
    ),
    "Brown badly scaled": Classic(
        squares(lambda x: (x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2)), (1, 1), 0
    ),
    "Beale": Classic(
        squares(
            lambda x: [
                c - x[0] * (1 - x[1] ** n) for n, c in enumerate((1.5, 2.25, 2.625), 1)
            ]
        ),
        (1, 1),
        0,
    ),
    "Jennrich and Sampson": Classic(squares(jennrich_sampson), (0.3, 0.4), 124.3621824),
    "helical valley": Classic(squares(helix), (-1, 0, 0), 0),
    "Box": Classic(squares(box), (0, 10, 20), 0),
    "Powell singular": Classic(
        squares(
            lambda x: (
                x[0] + 10 * x[1],
                5**0.5 * (x[2] - x[3]),
                (x[1] - 2 * x[2]) ** 2,
                10**0.5 * (x[0] - x[3]) ** 2,
            )
        ),
        (3, -1, 0, 1),
        0,
    ),
    "Wood": Classic(wood, (-3, -1, -3, -1), 0),
    "Brown and Dennis": Classic(squares(brown_dennis), (25, 5, -5, -1), 85822.20163),
    "penalty": Classic(
        squares(lambda x: (1e-5**0.5 * (x - 1), x @ x - 0.25)), (1, 2, 3, 4), 2.24997750e-5
    ),
    "variably dimensioned": Classic(
        squares(variably_dimensioned), tuple(1 - np.arange(1, 11) / 10), 0
    ),
}


def _hs100(x):
    return (
        (x[0] - 10) ** 2
        + 5 * (x[1] - 12) ** 2
        + x[2] ** 4
        + 3 * (x[3] - 11) ** 2
        + 10 * x[4] ** 6
        + 7 * x[5] ** 2
        + x[6] ** 4
        - 4 * x[5] * x[6]
        - 10 * x[5]
        - 8 * x[6]
    )


def _hs100_limits(x):
    return [
        127 - 2 * x[0] ** 2 - 3 * x[1] ** 4 - x[2] - 4 * x[3] ** 2 - 5 * x[4],
        282 - 7 * x[0] - 3 * x[1] - 10 * x[2] ** 2 - x[3] + x[4],
        196 - 23 * x[0] - x[1] ** 2 - 6 * x[5] ** 2 + 8 * x[6],
        -4 * x[0] ** 2 - x[1] ** 2 + 3 * x[0] * x[1] - 2 * x[2] ** 2 - 5 * x[5] + 11 * x[6],
    ]


def _hs106_limits(x):
    return [
        1 - 0.0025 * (x[3] + x[5]),
        1 - 0.0025 * (x[4] + x[6] - x[3]),
        1 - 0.01 * (x[7] - x[4]),
        x[0] * x[5] - 833.33252 * x[3] - 100 * x[0] + 83333.333,
        x[1] * x[6] - 1250 * x[4] - x[1] * x[3] + 1250 * x[3],
        x[2] * x[7] - 1250000 - x[2] * x[4] + 2500 * x[4],
    ]


CONSTRAINED = {
    "HS6": Classic(
        lambda x: (1 - x[0]) ** 2, (-1.2, 1), 0, lambda x: [10 * (x[1] - x[0] ** 2)]
    ),
    "HS7": Classic(
        lambda x: jnp.log1p(x[0] ** 2) - x[1],
        (2, 2),
        -(3**0.5),
        lambda x: [(1 + x[0] ** 2) ** 2 + x[1] ** 2 - 4],
    ),
    "HS10": Classic(
        lambda x: x[0] - x[1],
        (-10, 10),
        -1,
        positive=lambda x: [-3 * x[0] ** 2 + 2 * x[0] * x[1] - x[1] ** 2 + 1],
    ),
    "HS14": Classic(
        lambda x: (x[0] - 2) ** 2 + (x[1] - 1) ** 2,
        (2, 2),
        9 - 2.875 * 7**0.5,
        lambda x: [x[0] - 2 * x[1] + 1],
        lambda x: [1 - x[0] ** 2 / 4 - x[1] ** 2],
    ),
    "HS15": Classic(
        squares(rosenbrock),
        (-2, 1),
        306.5,
        positive=lambda x: [x[0] * x[1] - 1, x[0] + x[1] ** 2],
        high=(0.5, np.inf),
        others=(360.3797672,),
    ),
    "HS26": Classic(
        lambda x: (x[0] - x[1]) ** 2 + (x[1] - x[2]) ** 4,
        (-2.6, 2, 2),
        0,
        lambda x: [(1 + x[1] ** 2) * x[0] + x[2] ** 4 - 3],
    ),
    "HS35": Classic(
        lambda x: (
            9
            - x @ np.array([8.0, 6, 4])
            + x @ np.array([[2.0, 1, 1], [1, 2, 0], [1, 0, 1]]) @ x
        ),
        (0.5, 0.5, 0.5),
        1 / 9,
        positive=lambda x: [3 - x[0] - x[1] - 2 * x[2]],
        low=0,
    ),
    "HS36": Classic(
        lambda x: -jnp.prod(x),
        (10, 10, 10),
        -3300,
        positive=lambda x: [72 - x[0] - 2 * x[1] - 2 * x[2]],
        low=0,
        high=(20, 11, 42),
    ),
    "HS39": Classic(
        lambda x: -x[0],
        (2, 2, 2, 2),
        -1,
        lambda x: [x[1] - x[0] ** 3 - x[2] ** 2, x[0] ** 2 - x[1] - x[3] ** 2],
    ),
    "HS43": Classic(
        lambda x: x @ x + x[2] ** 2 - x @ np.array([5.0, 5, 21, -7]),
        (0, 0, 0, 0),
        -44,
        positive=lambda x: [
            8 - x @ x - x[0] + x[1] - x[2] + x[3],
            10 - x @ x - x[1] ** 2 - x[3] ** 2 + x[0] + x[3],
            5 - 2 * x[0] ** 2 - x[1] ** 2 - x[2] ** 2 - 2 * x[0] + x[1] + x[3],
        ],
    ),
    "HS71": Classic(
        lambda x: x[0] * x[3] * (x[0] + x[1] + x[2]) + x[2],
        (1, 5, 5, 1),
        17.0140173,
        lambda x: [x @ x - 40],
        lambda x: [jnp.prod(x) - 25],
        1,
        5,
    ),
    "HS78": Classic(
        jnp.prod,
        (-2, 1.5, 2, -1, -1),
        -2.91970041,
        lambda x: [x @ x - 10, x[1] * x[2] - 5 * x[3] * x[4], x[0] ** 3 + x[1] ** 3 + 1],
    ),
    "HS100": Classic(_hs100, (1, 2, 0, 4, 0, 1, 1), 680.6300573, positive=_hs100_limits),
    "HS106": Classic(
        lambda x: x[0] + x[1] + x[2],
        (5000, 5000, 5000, 200, 350, 150, 225, 425),
        7049.24802,
        positive=_hs106_limits,
        low=(100, 1000, 1000, 10, 10, 10, 10, 10),
        high=(10000, 10000, 10000, 1000, 1000, 1000, 1000, 1000),
    ),
}


def distance(p, target):
    """A loss that worker processes can import."""
    return jnp.sum((p["x"] - target) ** 2)
