"""Compare two trees."""

from typing import Any

from leafwise._compare._diff import Comparison, Difference


def diff(a: Any, b: Any, rtol: float = 0, atol: float = 0) -> list[Difference]:
    """List every difference in type, structure, static value, shape, dtype or value.

    ```python
    import jax.numpy as jnp
    from leafwise import tree

    [difference] = tree.diff({"w": jnp.ones(2)}, {"w": jnp.ones(3)})
    assert str(difference) == "['w']: shape differs: f32[2] != f32[3]"
    ```

    Values match where `abs(a - b) <= atol + rtol * abs(b)`, and NaN matches NaN. A
    Python number matches the array that JAX makes of it. Statics, enums, bools and keys
    must match exactly.
    """
    return list(_comparison(rtol, atol).differences(a, b))


def equal(a: Any, b: Any, rtol: float = 0, atol: float = 0) -> bool:
    """Tell whether [`diff`][leafwise.tree.diff] would find nothing.

    ```python
    from leafwise import tree

    assert tree.equal({"x": 1.0, "unit": "m"}, {"x": 1.001, "unit": "m"}, rtol=0.01)
    ```
    """
    return next(_comparison(rtol, atol).differences(a, b), None) is None


def _comparison(rtol: float, atol: float) -> Comparison:
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"Tolerances must not be negative, got {rtol=} and {atol=}.")
    return Comparison(rtol, atol)
