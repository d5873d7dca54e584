"""Problems that are hard to judge. A function that returns a vector gives residuals."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.stats

from leafwise.optimize import least_squares, minimize

INF = np.inf


class Hard(NamedTuple):
    fun: object
    start: tuple
    least: float | None = None
    """The least loss, or sum of squares. None if there is no minimum."""
    says: str = ""
    """A pattern for the message of the failure."""
    low: object = -INF
    high: object = INF
    equal: object = None
    positive: object = None

    def is_squares(self):
        return jax.eval_shape(lambda p: self.fun(p), np.array(self.start, float)).ndim > 0

    def fit(self, seed=0, *, as_loss=False, **options):
        """Give the fit, and its loss in the problem's own units. A seed picks other units."""
        powers = np.random.default_rng(seed).integers(-12, 12, len(self.start) + 1)
        factors = 10.0 ** (powers * bool(seed))
        units, start = factors[1:], factors[1:] * self.start

        def scaled(fun):
            return lambda p, factors: factors[0] * fun(p / factors[1:])

        fun, is_squares = scaled(self.fun), self.is_squares()
        if np.isfinite(self.low).any() or np.isfinite(self.high).any():
            options["bounds"] = scipy.optimize.Bounds(units * self.low, units * self.high)
        if is_squares and not as_loss:
            fit = least_squares(fun, start, (factors,), **options)
            return fit, 2 * fit.cost / factors[0] ** 2
        if is_squares:
            fit = minimize(lambda *a: jnp.sum(fun(*a) ** 2), start, (factors,), **options)
            return fit, fit.fun / factors[0] ** 2
        constraints = [
            {"type": kind, "fun": scaled(limit), "args": (factors,)}
            for kind, limit in {"eq": self.equal, "ineq": self.positive}.items()
            if limit
        ]
        fit = minimize(fun, start, (factors,), constraints=constraints, **options)
        return fit, fit.fun / factors[0]


def noise(size, seed=0):
    return np.random.default_rng(seed).normal(size=size)


def least_linear(columns, y):
    matrix = np.stack(columns, axis=1)
    matrix /= np.linalg.norm(matrix, axis=0)
    return np.sum((matrix @ np.linalg.lstsq(matrix, y)[0] - y) ** 2)


def least_separable(basis, y, limits):
    """Solve for the linear parameters exactly, and search for the one that is not."""
    return scipy.optimize.minimize_scalar(
        lambda value: least_linear(basis(value), y), bounds=limits, options={"xatol": 1e-10}
    ).fun


X = np.linspace(1, 10, 20)
T = np.linspace(0, 4, 20)
BENT = X + 0.01 * X**2 + 0.05 * noise(20)
LINE = 2 * X + 0.1 * noise(20)
DECAY = 3 * np.exp(-T) + 0.02 * noise(20)
MARGINS = np.array([[2, -1], [1, -1], [1, 1], [2, 1.0]])
SAMPLE = np.r_[noise(30), 9]
LIVES = 10 + 5 * np.random.default_rng(0).weibull(0.6, 60)
WAITS = 3 + np.random.default_rng(0).exponential(2, 200)
PEAKS = scipy.stats.genextreme.rvs(-0.2, 30, 8, size=200, random_state=0)
PARETO = scipy.stats.genpareto.rvs(0.3, scale=2, size=300, random_state=4)
DESIGN, TARGET = noise((30, 4)), noise(30, 1)
ORTHOGONAL = np.linalg.qr(noise((6, 6)))[0]
HERTZ = np.linspace(1e9, 1e10, 30)
POWER = 1e-15 * HERTZ**1.6 + 1 + 0.05 * noise(30)
METERS = np.linspace(3e-7, 2e-6, 50)
DAYS = 2460000.37 + np.linspace(-0.05, 0.05, 30)
DIP = np.exp(-(((DAYS - 2460000.372) / 0.01) ** 2)) + 0.05 * noise(30)


def exponential(p):
    return p[0] * jnp.exp(-X / p[1]) + p[2] - BENT


def mixture(p):
    bulk, peak = (jax.scipy.stats.norm.pdf(SAMPLE, *each) for each in (p[:2], p[2:]))
    return -jnp.sum(jnp.log(0.9 * bulk + 0.1 * peak))


def weibull(p):
    z = (LIVES - p[1]) / p[2]
    return -jnp.sum(jnp.log(p[0] / p[2]) + (p[0] - 1) * jnp.log(z) - z ** p[0])


def waiting(penalty):
    def loss(p):
        inside = WAITS.size * jnp.log(p[1]) + jnp.sum(WAITS - p[0]) / p[1]
        return jnp.where(p[0] <= WAITS.min(), inside, penalty)

    return loss


def extreme(p):
    t = 1 + p[0] * (PEAKS - p[1]) / p[2]
    return jnp.sum(jnp.log(p[2]) + (1 + 1 / p[0]) * jnp.log(t) + t ** (-1 / p[0]))


def radiance(kelvin, xp=jnp):
    return 1.19e-16 / METERS**5 / xp.expm1(0.014388 / METERS / kelvin)


def hinge(power):
    return lambda p: (jax.nn.relu(1 - MARGINS @ p) ** power).sum()


def student(p):
    """The tails of an even spread are lighter than a normal's, so the degrees run away."""
    return -jax.scipy.stats.t.logpdf(T - 2, p[0], 0, p[1]).sum()


def least_largest_deviation():
    rows = np.column_stack([np.vstack([DESIGN, -DESIGN]), -np.ones(60)])
    limits = np.r_[TARGET, -TARGET]
    return scipy.optimize.linprog([0] * 4 + [1], rows, limits, bounds=(None, None)).fun


def least_deviations():
    equations = np.hstack([DESIGN, np.eye(30), -np.eye(30)])
    limits = [(None, None)] * 4 + [(0, None)] * 60
    return scipy.optimize.linprog(
        [0] * 4 + [1] * 60, None, None, equations, TARGET, limits
    ).fun


def lasso(p):
    return jnp.sum((ORTHOGONAL @ p - TARGET[:6]) ** 2) / 2 + 0.7 * jnp.abs(p).sum()


def least_lasso():
    """With an orthogonal design, the lasso is a soft threshold, and its least loss Huber's."""
    return scipy.special.huber(0.7, ORTHOGONAL.T @ TARGET[:6]).sum()


SPECTRUM = radiance(5800, np) * 2e-5 + 5e6 * noise(50)
ON_LINE = least_linear([X], LINE)
ON_DECAY = least_separable(lambda k: [np.exp(-k * T)], DECAY, (0.5, 2))
ON_EXTREME = scipy.stats.genextreme.nnlf(scipy.stats.genextreme.fit(PEAKS), PEAKS)
ON_MIXTURE = -np.log(
    0.1 * scipy.stats.norm.pdf(0, 0, 0.1) * 0.9**30
) + scipy.stats.norm.nnlf(scipy.stats.norm.fit(SAMPLE[:30]), SAMPLE[:30])
AWAY, POLE = "run.* away", "pole|no step does|still falls|not finite"

NO_MINIMUM = {
    "an exponential on a line": Hard(exponential, (-10, 5, 10), says=r"\[1\].* run.* away"),
    "an exponential on an exact line": Hard(
        lambda p: p[0] * jnp.exp(-X / p[1]) + p[2] - X, (-10, 5, 10), says=AWAY
    ),
    "Michaelis-Menten on a line": Hard(
        lambda p: p[0] * X / (p[1] + X) - 2 * X - 0.1 * X**2, (1, 1), says=AWAY
    ),
    "a circle on a line": Hard(
        lambda p: jnp.hypot(X - p[0], 1 - p[1]) - p[2], (5, 4, 3.5), says=AWAY
    ),
    "separable classes": Hard(
        lambda p: jnp.logaddexp(0, -MARGINS @ p).sum(), (0.5, 0.25), says=AWAY
    ),
    "classes that one feature separates": Hard(
        lambda p: jnp.logaddexp(0, jnp.array([p[0], -p[0], p[0], -p[0] - p[1]])).sum(),
        (0.5, 0.25),
        says=r"as \[1\] run",
    ),
    "exp(-x)": Hard(lambda p: jnp.exp(-p[0]), (0.5,), says=AWAY),
    "exp(-x) where it has underflowed": Hard(
        lambda p: jnp.exp(-p[0]), (900,), says="plateau"
    ),
    "exp(-x**2)": Hard(lambda p: jnp.exp(-p @ p), (0.5, 0.25), says=AWAY),
    "1 + exp(-x**2)": Hard(lambda p: 1 + jnp.exp(-p @ p), (0.5, 0.25), says=AWAY),
    "1 + 1 / x**2": Hard(lambda p: 1 + 1 / p[0] ** 2, (1,), says=AWAY),
    "a runaway beside a kink": Hard(
        lambda p: 1 + abs(p[0] - 2) + jnp.exp(-p[1]), (1, 1), says=r"as \[1\] run"
    ),
    "a runaway beside a large product": Hard(
        lambda p: 1 + (p[0] * p[1] / 1e8 - 1) ** 2 + jnp.exp(-p[2]), (1, 1, 1), says=AWAY
    ),
    "a runaway along a constraint": Hard(
        lambda p: 1 + p[0] ** 2, (1, 1), says=r"\[1\]", equal=lambda p: p[0] * p[1] - 1
    ),
    "a group without counts": Hard(
        lambda p: jnp.exp(p[0]) - 7 * p[0] + jnp.exp(p.sum()),
        (0.5, 0.5),
        says=r"as \[1\] run",
    ),
    "logits of a count of zero": Hard(
        lambda p: -np.array([0, 30, 10]) @ jax.nn.log_softmax(p), (0.1, 0.2, 0.3), says=AWAY
    ),
    "a runaway from an offset": Hard(
        lambda p: 1 + (p[0] - 1e6) ** -2, (1e6 + 1,), says=AWAY
    ),
    "arctan": Hard(lambda p: jnp.arctan(p[0]) + (p[1] - 1) ** 2, (1, 3), says=AWAY),
    "-log(log(x))": Hard(lambda p: -jnp.log(jnp.log(p[0])), (3,), says=AWAY),
    "Peano's surface": Hard(
        lambda p: (p[1] - p[0] ** 2) * (p[1] - 2 * p[0] ** 2), (0, 0), says=AWAY
    ),
    "an inflection": Hard(lambda p: 5 + (p[0] - 1) ** 3 + p[1] ** 2, (2, 1), says=AWAY),
    "Student's t on light tails": Hard(student, (4, 1), says=r"\[0\]", low=0),
    "a sigmoid on a step": Hard(
        lambda p: jax.nn.sigmoid(p[0] * (X - p[1])) - (X > 4), (1, 5), says=AWAY
    ),
    "a runaway along an inequality": Hard(
        lambda p: p[1], (1, 2), says=r"\[0\]", positive=lambda p: p[1] - jnp.exp(-p[0])
    ),
    "a valley with a slight slope": Hard(
        lambda p: 1 + (p[0] - p[1]) ** 2 + 1e-4 * p.sum(), (1, 2), says=AWAY
    ),
    "-x": Hard(lambda p: -p[0], (1,), says=AWAY),
    "x**3": Hard(lambda p: p[0] ** 3, (1,), says=AWAY),
    "a pole": Hard(lambda p: -1 / (p[0] - 1) ** 2, (2.3,), says=POLE),
    "log(x)": Hard(lambda p: jnp.log(p[0]), (2,), says=POLE),
    "log(x) on a bound": Hard(lambda p: jnp.log(p[0]), (2,), says=POLE, low=0),
    "a pole that a floor hides": Hard(
        lambda p: jnp.log(p[0] + 1e-100) + (p[1] - 1) ** 2, (2, 2), says="pole", low=0
    ),
    "log(abs(x - 1))": Hard(lambda p: jnp.log(abs(p[0] - 1)), (2.3,), says=POLE),
    "two opposite charges": Hard(
        lambda p: -1 / jnp.linalg.norm(p[:2] - p[2:]), (0.3, 1, 2, -1), says=POLE
    ),
    "a peak on one datum": Hard(mixture, (0, 1, 8, 1), says=POLE),
    "a Weibull origin on the first datum": Hard(weibull, (1, 5, 5), says=POLE),
    "a weak pole": Hard(
        lambda p: jnp.sum(0.6 * jnp.log(PARETO - p[0]) + 0.01 * (PARETO - p[0])),
        (-1e-3,),
        says=POLE,
    ),
    "a peak that misses the data": Hard(
        lambda p: p[0] + jnp.exp(-((T - p[1]) ** 2)) - 1, (0.5, 1e6), says=r"\[1\].*plateau"
    ),
    "a penalty wall": Hard(waiting(1e10), (1, 1), says=r"jumps along \[0\]"),
    "an infinite wall": Hard(waiting(INF), (1, 1), says=r"\[0\].*not finite"),
    "an edge": Hard(
        lambda p: p[0] + jnp.where(p[0] < 1, np.nan, 0), (2,), says="not finite"
    ),
    "steps": Hard(lambda p: jnp.round(p[0]) ** 2, (5.2,), says="round, argmax"),
    "a wrong derivative": Hard(
        lambda p: (p[0] - 3) ** 2 + jax.lax.stop_gradient(5 * p[0]),
        (0,),
        says="wrong derivative",
    ),
    "a broken equality": Hard(
        lambda p: p @ p, (1,), says="broken", equal=lambda p: p @ p + 1
    ),
    "a broken inequality": Hard(
        lambda p: p @ p, (1,), says="broken", positive=lambda p: -p @ p - 1
    ),
}

FLAT = {
    "exact data": Hard(lambda p: p[0] * jnp.exp(-p[1] * T) - 3 * np.exp(-T), (1, 2), 0),
    "an unused parameter": Hard(lambda p: p[0] * X - LINE, (1, 1), ON_LINE),
    "a steep line and an unused parameter": Hard(lambda p: (p[0] - 5e6) * X, (1, 1), 0),
    "a * b": Hard(lambda p: p[0] * p[1] * X - LINE, (1, 3), ON_LINE),
    "a * b from a solution": Hard(lambda p: (p[0] * p[1] - 2) * X, (1, 2), 0),
    "a * b that grow a millionfold": Hard(
        lambda p: p[0] * p[1] * X - 1e16 * LINE, (1, 1), 1e32 * ON_LINE
    ),
    "a + b": Hard(lambda p: (p[0] + p[1]) * X - LINE, (1, 3), ON_LINE),
    "A * exp(x + c)": Hard(
        lambda p: p[0] * jnp.exp(p[1] - p[2] * T) - DECAY, (1, 0.5, 2), ON_DECAY
    ),
    "w / w.sum()": Hard(
        lambda p: DESIGN @ p / p.sum() - TARGET,
        (1, 2, 3, 4),
        least_linear(list((DESIGN[:, 1:] - DESIGN[:, :1]).T), TARGET - DESIGN[:, 0]),
    ),
    "two exponentials on one": Hard(
        lambda p: p[:2] @ jnp.exp(-p[2:, None] * T) - 3 * np.exp(-T), (1, 1, 0.5, 2), 0
    ),
    "a ring": Hard(lambda p: (p @ p - 1) ** 2, (2, 1), 0),
    "a raised ring": Hard(lambda p: (p @ p - 1) ** 2 + 1, (0.2, 0.1), 1),
    "x**4": Hard(lambda p: p[0] ** 4, (2,), 0),
    "1 + (x - 1)**4": Hard(lambda p: 1 + (p[0] - 1) ** 4, (3,), 1),
    "a bent valley": Hard(lambda p: (p[1] - jnp.sin(p[0])) ** 2, (1, 3), 0),
    "a bent valley of eighth order": Hard(
        lambda p: p[0] ** 8 + (p[1] - p[0] ** 2) ** 2, (1, 1), 0
    ),
    "Powell's singular function": Hard(
        lambda p: jnp.array(
            [
                p[0] + 10 * p[1],
                5**0.5 * (p[2] - p[3]),
                (p[1] - 2 * p[2]) ** 2,
                10**0.5 * (p[0] - p[3]) ** 2,
            ]
        ),
        (3, -1, 0, 1),
        0,
    ),
    "a hinge": Hard(hinge(1), (0.5, 0.25), 0),
    "a squared hinge": Hard(hinge(2), (0.5, 0.25), 0),
    "a cubed hinge": Hard(hinge(3), (0.5, 0.25), 0),
    "a hinge that holds at the start": Hard(hinge(2), (5, 0.25), 0),
    "fewer data than parameters": Hard(
        lambda p: p[0] * jnp.exp(-p[1] * T[:2]) + p[2] - DECAY[:2], (1, 2, 0.5), 0
    ),
    "a peak on no signal": Hard(
        lambda p: p[0] * jnp.exp(-0.5 * ((np.linspace(-4, 4, 40) - p[1]) / p[2]) ** 2),
        (1, 0, 0.7),
        0,
        low=(0, -INF, 0),
        high=(INF, INF, 1.1),
    ),
    "a Rayleigh quotient": Hard(
        lambda p: jnp.sum((DESIGN @ p) ** 2) / (p @ p),
        (1, 2, 3, 4),
        np.linalg.svd(DESIGN)[1][-1] ** 2,
    ),
    "a matrix of rank one": Hard(
        lambda p: (jnp.outer(p[:3], p[3:]) - DESIGN[:3, :3]).ravel(),
        (1, 2, 1, 1, 0.5, 1),
        np.sum(np.linalg.svd(DESIGN[:3, :3])[1][1:] ** 2),
    ),
    "logits": Hard(
        lambda p: -X[:3] @ jax.nn.log_softmax(p),
        (0.1, 0.2, 0.3),
        -X[:3] @ np.log(X[:3] / X[:3].sum()),
    ),
    "a limit that is never reached": Hard(
        lambda p: jnp.minimum(p[0] * X, p[1]) - LINE, (1, 50), ON_LINE
    ),
    "a Jacobian that vanishes": Hard(
        lambda p: p[0] ** 2 * T + p[1] + T - 3, (1, 1), least_linear([T**0], T)
    ),
}

CURVED = {
    "a large offset": Hard(lambda p: 1e12 + (p[0] - 3) ** 2 + (p[0] - 3) ** 4, (1,), 1e12),
    "a start on a maximum": Hard(lambda p: jnp.cos(p[0]), (0,), -1, low=0, high=4),
    "a start on a saddle": Hard(lambda p: p[0] * p[1] - np.arange(1, 4), (0, 0), 2),
    "a start on a wide saddle": Hard(
        lambda p: p[0] * p[1] - 1e20 * np.arange(1, 4), (0, 0), 2e40
    ),
    "a start on a narrow saddle": Hard(
        lambda p: p[0] * p[1] - 1e-20 * np.arange(1, 4), (0, 0), 2e-40
    ),
    "a saddle that Gauss and Newton miss": Hard(
        lambda p: jnp.array([p[0], p[1], 1 - 3 * p[0] * p[1]]), (0, 0), 5 / 9
    ),
    "a saddle of third order": Hard(
        lambda p: p[0] * jnp.sin(p[1] * T) ** 2 + p[2] - 2 * np.sin(0.4 * T) ** 2,
        (0, 0, 0),
        0,
    ),
    "two equal terms": Hard(
        lambda p: jnp.exp(-p[:, None] * T).sum(0) - np.exp(-T / 2) - np.exp(-3 * T),
        (1, 1),
        0,
    ),
    "a tiny start": Hard(
        lambda p: p[0] * jnp.exp(-p[1] * T) - DECAY, (1e-8, 1e-8), ON_DECAY
    ),
    "a tiny start on a bound": Hard(
        lambda p: p[0] * X + p[1] - 1e12 * LINE,
        (0, 1e-8),
        1e24 * least_linear([X, X**0], LINE),
        low=(0, -INF),
    ),
    "a start where the formula cancels": Hard(extreme, (1e-12, 30, 8), ON_EXTREME),
    "a start where the formula nearly cancels": Hard(extreme, (-1e-9, 30, 8), ON_EXTREME),
    "an amplitude that shrinks by many orders": Hard(
        lambda p: p[0] * HERTZ ** p[1] + p[2] - POWER,
        (1, 3, 0),
        least_separable(lambda b: (HERTZ**b, HERTZ**0), POWER, (1, 2)),
    ),
    "an amplitude that shrinks by more orders": Hard(
        lambda p: p[0] * HERTZ ** p[1] + p[2] - POWER,
        (1, 4, 1),
        least_separable(lambda b: (HERTZ**b, HERTZ**0), POWER, (1, 2)),
    ),
    "a decay and an offset from a tiny start": Hard(
        lambda p: p[0] * jnp.exp(-p[1] * T) + p[2] - 2.5 * np.exp(-1.3 * T) - 0.5,
        (1e-8, 1e-8, 1e-8),
        0,
    ),
    "a rate whose logarithm is undefined beyond zero": Hard(
        lambda p: 1000 * (0.2 / p[0] + jnp.log(p[0])), (1,), 1000 * (1 + np.log(0.2))
    ),
    "a spectrum that has died out": Hard(
        lambda p: p[0] * radiance(p[1]) - SPECTRUM,
        (1, 300),
        least_separable(lambda kelvin: [radiance(kelvin, np)], SPECTRUM, (3e3, 1e4)),
    ),
    "a narrow dip on a Julian date": Hard(
        lambda p: p[0] * jnp.exp(-(((DAYS - p[1]) / 0.01) ** 2)) - DIP,
        (0.8, 2460000.37),
        least_separable(
            lambda at: [np.exp(-(((DAYS - 2460000.37 - at) / 0.01) ** 2))], DIP, (0, 0.005)
        ),
    ),
    "a line on timestamps": Hard(
        lambda p: p[0] * (1.7e9 + 1e3 * X) + p[1] - LINE,
        (1, 1),
        least_linear([X, X**0], LINE),
    ),
    "a polynomial of degree nine": Hard(
        lambda p: jnp.polyval(p, X) - LINE,
        (1,) * 10,
        least_linear([(X - 5.5) ** k for k in range(10)], LINE),
    ),
    "a quartic at an offset": Hard(lambda p: 1 + (p[0] - 1e6) ** 4, (1e6 + 2,), 1),
    "a minimum beside a pole": Hard(
        lambda p: jnp.log(p[0]) + 1e-4 / p[0] ** 2, (0.5,), np.log(2e-4) / 2 + 0.5
    ),
}

LIMITED = {
    "a probability": Hard(
        lambda p: -(50 * jnp.log(p[0]) + 950 * jnp.log1p(-p[0])),
        (0.5,),
        -(50 * np.log(0.05) + 950 * np.log(0.95)),
        low=0,
        high=1,
    ),
    "a probability near its bound": Hard(
        lambda p: -(1e6 * jnp.log(p[0]) + 3 * jnp.log(1 - p[0] + 1e-100)),
        (0.5,),
        1e6 * np.log1p(3e-6) + 3 * np.log(1 + 1e6 / 3),
        low=0,
        high=1,
    ),
    "a rate": Hard(
        lambda p: 1000 * (0.2 / p[0] + jnp.log(p[0])), (1,), 1000 * (1 + np.log(0.2)), low=0
    ),
    "a pulse in seconds": Hard(
        lambda p: (
            p[0] * jnp.exp(-((1e-13 * (T - 2) / p[1]) ** 2)) - np.exp(-((T - 2) ** 2))
        ),
        (0.8, 6e-14),
        0,
        low=0,
    ),
    "a peak that a bound keeps wide": Hard(
        mixture, (0, 1, 8, 1), ON_MIXTURE, low=(-9, 0.1, -9, 0.1)
    ),
    "an infinite slope on a bound": Hard(lambda p: jnp.sqrt(p[0]) + p[0], (1,), 0, low=0),
    "a corner": Hard(lambda p: p[0] * p[1], (0, 0), 0, low=0, high=1),
    "a saddle in a corner": Hard(lambda p: -p[0] * p[1], (0, 0), -1, low=0, high=1),
    "a bound that the minimum only touches": Hard(
        lambda p: p[0] * T + p[1] - 2 * T, (1, 1), 0, low=0
    ),
    "a bound for a runaway": Hard(lambda p: 1 + jnp.exp(-p[0]), (1,), 1, high=1e4),
    "a bound for an exponential on a line": Hard(
        exponential,
        (-10, 5, 10),
        least_linear([np.exp(-X / 1e3), X**0], BENT),
        high=(INF, 1e3, INF),
    ),
    "a bound in place of a wall": Hard(
        waiting(INF),
        (1, 1),
        200 * (np.log(WAITS.mean() - WAITS.min()) + 1),
        high=(WAITS.min() * (1 - 1e-15), INF),
    ),
    "the center of a circle": Hard(jnp.sum, (0, 0), -2, equal=lambda p: p @ p - 2),
    "the nearest point of a circle": Hard(
        lambda p: (p[0] - 3) ** 2 + (p[1] - 1) ** 2,
        (1, 1),
        (10**0.5 - 7.3**0.5) ** 2,
        equal=lambda p: p @ p - 7.3,
    ),
    "a power that is undefined beyond a bound": Hard(
        lambda p: p[0] ** 2.5 + (p[0] + 1) ** 2 + (p[1] - 2) ** 2,
        (0.01, 3),
        1,
        low=0,
        high=5,
    ),
    "a box of greatest volume": Hard(
        lambda p: -jnp.prod(p),
        (0, 0, 0),
        -3456,
        low=0,
        positive=lambda p: 72 - p @ np.array([1, 2, 2]),
    ),
    "one equality twice": Hard(
        lambda p: p @ p, (3, 1), 0.5, equal=lambda p: np.array([1, 2]) * (p.sum() - 1)
    ),
    "a corner of four limits": Hard(
        lambda p: -p.sum(),
        (0.1, 0.2),
        -2,
        high=1,
        positive=lambda p: jnp.array([2 - p.sum(), 3 - 2 * p[0] - p[1]]),
    ),
    "a free energy": Hard(
        lambda p: p @ (jnp.log(p) + np.array([0, 5, 20])),
        (0.3, 0.3, 0.4),
        -np.log(1 + np.exp(-5) + np.exp(-20)),
        low=0,
        equal=lambda p: p.sum() - 1,
    ),
    "a flat minimum on a constraint": Hard(
        lambda p: p[0] + p[1], (2, 3), 1, positive=lambda p: p[0] + p[1] - 1
    ),
}

KINKED = {
    "abs(x)": Hard(lambda p: abs(p[0]), (2,), 0),
    "a norm": Hard(lambda p: 1 + jnp.linalg.norm(p - 1), (2, 3), 1),
    "a kink that bends": Hard(
        lambda p: 8 * abs(p[0] ** 2 - p[1]) + (1 - p[0]) ** 2, (-1.2, 1), 0
    ),
    "a kink far below the start": Hard(
        lambda p: abs(1e19 * p - np.arange(3)).sum(), (1,), 2
    ),
    "least absolute deviations": Hard(
        lambda p: abs(DESIGN @ p - TARGET).sum(), (1, 1, 1, 1), least_deviations()
    ),
    "the least largest deviation": Hard(
        lambda p: abs(DESIGN @ p - TARGET).max(), (1, 1, 1, 1), least_largest_deviation()
    ),
    "a median on a datum": Hard(
        lambda p: jnp.linalg.norm(np.array([[1, 1], [5, 4], [-3, 1]]) - p, axis=1).sum(),
        (3, 3),
        9,
    ),
    "a dead zone": Hard(
        lambda p: 1 + jax.nn.relu(abs(p[0] * X + p[1] - LINE) - 0.5).sum(), (1, 1), 1
    ),
    "a lasso": Hard(lasso, (1,) * 6, least_lasso()),
    "a kink and a bound": Hard(
        lambda p: abs(p[0] - p[1]) + (p[1] + 1) ** 2 / 4, (2, 3), 0.25, low=(0, -INF)
    ),
    "a constraint with kinks": Hard(
        lambda p: jnp.sum((p - np.array([2, 0.3, 1.5])) ** 2),
        (0.1, 0.1, 0.1),
        2 * 1.25**2 + 0.3**2,
        positive=lambda p: 1 - abs(p).sum(),
    ),
}

MINIMUM = FLAT | CURVED | LIMITED | KINKED
QUICK = [
    "an exponential on a line",
    "Michaelis-Menten on a line",
    "a circle on a line",
    "separable classes",
    "exp(-x)",
    "1 + exp(-x**2)",
    "1 + 1 / x**2",
    "a pole",
    "log(x)",
    "two opposite charges",
    "a peak on one datum",
    "exp(-x) where it has underflowed",
    "a valley with a slight slope",
    "steps",
    "a wrong derivative",
    "exact data",
    "an unused parameter",
    "a steep line and an unused parameter",
    "a * b",
    "a + b",
    "A * exp(x + c)",
    "w / w.sum()",
    "two exponentials on one",
    "a ring",
    "x**4",
    "a bent valley",
    "a bent valley of eighth order",
    "Powell's singular function",
    "a squared hinge",
    "fewer data than parameters",
    "a saddle that Gauss and Newton miss",
    "an amplitude that shrinks by more orders",
    "a narrow dip on a Julian date",
    "a bound for a runaway",
    "the center of a circle",
    "a kink that bends",
    "a dead zone",
]
"""The default tests have these, and the exhaustive ones all."""
