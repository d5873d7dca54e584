import jax.numpy as jnp
import pytest

from leafwise.optimize import root

METHODS = [
    "hybr",
    "lm",
    "broyden1",
    "broyden2",
    "anderson",
    "linearmixing",
    "diagbroyden",
    "excitingmixing",
    "krylov",
    "df-sane",
]


def equations(p, c):
    # Near a multiple of minus the identity, which the mixing methods need.
    return {"x": c - p["x"] - 0.1 * p["y"] ** 2, "y": 2 - p["y"] + 0.1 * (p["x"] - 1)}


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_every_method(method, x64):
    fit = root(equations, {"x": 0.5, "y": 1.5, "unit": "m"}, (1.4,), method, x64=x64)
    assert fit.success, fit.message
    assert fit.params == pytest.approx(
        {"x": 1, "y": 2, "unit": "m"}, abs=1e-8 if x64 else 1e-4
    )


@pytest.mark.parametrize("method", ["hybr", "lm", "krylov"])
def test_a_small_function_is_solved(method):
    assert root(lambda x: 1e-12 * (x**2 - 4), 1.0, method=method).params == pytest.approx(
        2, abs=1e-3
    )


@pytest.mark.parametrize("method", ["hybr", "lm"])
@pytest.mark.parametrize(
    ("function", "start"), [(lambda x: x**2 + 1, 1.0), (lambda x: jnp.exp(-x) + 0.5, 200.0)]
)
def test_no_root_is_no_success(method, function, start):
    assert not root(function, start, method=method).success


def test_a_start_at_the_root_and_a_root_at_zero():
    assert root(lambda x: x**2 - 2, 2**0.5).success
    assert root(jnp.sin, 0.5).success


def test_a_complex_root():
    assert root(lambda z: z**2 + 1, 0.5 + 0.5j).params == pytest.approx(1j, abs=1e-6)


def test_a_root_outside_the_bounds_is_a_failure():
    fit = root(lambda p: p["x"] + 1, {"x": 1.0}, bounds=(0, None))
    assert not fit.success
    assert "['x'] outside its bounds" in fit.message


def test_a_callback_sees_the_tree_and_the_residuals():
    seen = []
    root(
        equations,
        {"x": 0.5, "y": 1.5},
        (1.4,),
        "broyden1",
        callback=lambda p, f: seen.append((p, f)),
    )
    assert seen[-1][0]["y"] == pytest.approx(2, abs=1e-3)
    assert seen[-1][1].shape == (2,)


def test_the_numbers_of_equations_and_unknowns_must_agree():
    with pytest.raises(ValueError, match="1 equations for 2 unknowns"):
        root(sum, [1.0, 2.0])
