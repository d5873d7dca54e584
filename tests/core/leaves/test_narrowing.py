"""The refusal of lossy conversions, against Python's exact arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leafwise._core.leaves import refuse_lossy, refuse_wrapping

NEAR_POWERS = st.builds(
    lambda sign, power, step: sign * 2**power + step,
    st.sampled_from([-1, 1]),
    st.integers(0, 62),
    st.integers(-1, 1),
)


def is_refused(value, dtype=None):
    try:
        refuse_lossy(value, lambda: ".x", dtype)
    except ValueError as error:
        assert str(error).startswith(".x holds")  # noqa: PT017
        return True
    return False


@given(NEAR_POWERS, st.sampled_from(["i1", "u1", "i4", "u4", "u8", "f2", "f4", "f8"]))
def test_an_integer_passes_exactly_if_it_survives(number, dtype):
    with np.errstate(all="ignore"):
        survives = np.array(number).astype(dtype).item() == number
    assert is_refused(np.array([0, number]), np.dtype(dtype)) != survives
    assert is_refused(number, np.dtype(dtype)) != survives


@pytest.mark.parametrize(
    "value",
    [1e-50, np.array([0, 1e-50]), np.float64(1e40), 1e-50j, 2**31, 2**63, -(2**70)],
)
def test_what_single_precision_would_lose_is_refused(value):
    assert is_refused(value)


@pytest.mark.parametrize(
    "value",
    [
        *[0.1, True, "text", None, 2**31 - 1, 0.1j, np.zeros(0, int), np.ones(2, ">f8")],
        np.array([0, np.nan, -np.inf, 1e-30, 1e-50]),
        np.ones(2, jnp.bfloat16),
    ],
)
def test_rounding_passes(value):
    assert not is_refused(value)


def test_the_target_decides():
    with jax.enable_x64(True):
        assert not is_refused(1e-50)
        assert not is_refused(np.int64(2**40))
    placed = jax.device_put(np.float32(1e30), jax.devices()[0])
    assert is_refused(placed, jnp.float16)
    assert not is_refused(placed, jnp.bfloat16)
    assert is_refused(2.5, jnp.int32)
    assert not is_refused(2.0, jnp.int32)
    assert is_refused(1j, jnp.float32)
    assert not is_refused(1 + 0j, jnp.float32)
    assert not is_refused(jax.random.key(0))


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match=r"\.x is a masked array"):
        refuse_lossy(np.ma.array([1.0]), lambda: ".x")


def test_the_check_for_transforms_names_the_leaf_that_wraps():
    with pytest.raises(ValueError, match=r"leaf 2 holds an integer that i32 can't"):
        refuse_wrapping(
            [np.array([1e-50]), np.arange(2), np.array([2**40])], "leaf {}".format
        )
