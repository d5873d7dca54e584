"""What a jaxpr shows: which computation it is, how precise, and whether it is smooth."""

import enum
import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from leafwise.optimize._tracing._conversions import forget_conversion

_KNOWN = frozenset(
    value
    for module in (jax.lax, jax.lax.linalg, core.primitives)
    for value in vars(module).values()
    if isinstance(value, core.Primitive) and not value.name.startswith("custom_")
)
_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")
_COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne", "convert_element_type"})
_BRANCHES = frozenset(
    "abs max min clamp sign floor ceil round rem sort top_k argmax argmin "  # noqa: SIM905
    "reduce_max reduce_min cummax cummin reduce_window_max reduce_window_min "
    "pure_callback io_callback".split()
)
_POWERS = frozenset({"sqrt", "cbrt", "pow", "svd", "eigh"})
_PLAIN = (
    int,
    str,
    bool,
    type(None),
    np.dtype,
    enum.Enum,
    jax.sharding.Sharding,
    jax.sharding.Mesh,
)


class Survey:
    """One pass over a jaxpr and those inside it.

    Attributes:
        key: Equal for two jaxprs only if they compute the same from their inputs.
        hides_rules: Whether derivatives depend on Python code that the key does not show.
        holds_objects: Whether the key holds a user's object, such as a callback.
        narrowest: The spacing of the coarsest float that a varying value is rounded to.
        branches: Whether it can be constant on a whole region, as `maximum` is.
        kinked: Whether its slope can jump, as that of `abs` or of a norm does.
        loops: Whether it has a loop, and so may run for long.
        wide_draws: Whether it draws 64-bit random numbers.
        may_overflow: Whether it takes a power of integers with fewer than 64 bits.
        conversions: Weak references to the NumPy constants that JAX may have narrowed.
        integers: The NumPy constants that hold integers, also those of inner jaxprs.
    """

    def __init__(self, jaxpr: Any, varying: Sequence[bool], conversions: list[Any]) -> None:
        self.conversions = conversions
        self.integers: list[np.ndarray] = []
        self.hides_rules = self.holds_objects = self.may_overflow = False
        self.loops = self.branches = self.kinked = self.wide_draws = False
        self.narrowest = 0.0
        self.key = self._jaxpr(jaxpr, varying)

    def _jaxpr(self, jaxpr: Any, varying: Sequence[bool]) -> Hashable:
        inputs = jaxpr.invars
        if len(varying) != len(inputs):
            varying = [any(varying)] * len(inputs)
        moving = {var for var, varies in zip(inputs, varying, strict=True) if varies}
        numbers = {var: n for n, var in enumerate((*jaxpr.constvars, *inputs))}
        parts: list[Hashable] = [tuple(var.aval for var in numbers)]

        def name(atom: Any) -> Hashable:
            if isinstance(atom, core.Literal):
                return atom.aval, self._constant(atom.val)
            return numbers[atom]

        for eqn in jaxpr.eqns:
            flags = [
                type(atom) is not core.Literal and atom in moving for atom in eqn.invars
            ]
            self._note(eqn, any(flags))
            if any(flags):
                moving.update(eqn.outvars)
            is_custom = eqn.primitive.name.startswith("custom_")
            settings = [
                (key, self._setting(value, flags))
                for key, value in eqn.params.items()
                if not (is_custom and key in _RULES)
            ]
            parts.append((eqn.primitive, *map(name, eqn.invars), *settings))
            for var in eqn.outvars:
                numbers[var] = len(numbers)
        return *parts, *map(name, jaxpr.outvars)

    def _setting(self, value: Any, varying: Sequence[bool]) -> Hashable:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, core.ClosedJaxpr):  # type: ignore[attr-defined]
            return self._jaxpr(value.jaxpr, varying), *map(self._constant, value.consts)
        if isinstance(value, core.Jaxpr):
            return self._jaxpr(value, varying)
        if isinstance(value, Mapping):
            value = tuple(value.items())
        if isinstance(value, (tuple, list)):
            return tuple([self._setting(item, varying) for item in value])
        if isinstance(value, (float, complex, np.ndarray, np.generic, jax.Array)):
            return self._constant(value)
        # JAX itself compares any other setting by `==`, and a callback runs afresh anyway.
        self.holds_objects |= callable(value) or not type(value).__module__.startswith(
            "jax"
        )
        try:
            hash(value)
        except TypeError:
            return object()
        return value

    def _constant(self, value: Any) -> Hashable:
        if (reference := forget_conversion(value)) and value.ndim:
            self.conversions.append(reference)
        if isinstance(value, jax.Array) and jnp.issubdtype(
            value.dtype, jax.dtypes.prng_key
        ):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        if array.dtype.kind in "iu" and isinstance(value, np.ndarray):
            self.integers.append(array.copy())
        content = array.tobytes()
        return array.dtype, content if array.size < 8 else hashlib.sha256(content).digest()

    def _note(self, eqn: Any, varies: bool) -> None:
        name = eqn.primitive.name
        if name.startswith(("random_", "rng_")):
            self.wide_draws |= eqn.params.get("bit_width") == 64 or any(
                var.aval.dtype == np.float64 for var in eqn.outvars
            )
        if name in ("integer_pow", "square"):
            dtype = eqn.outvars[0].aval.dtype
            self.may_overflow |= dtype.kind in "iu" and dtype.itemsize < 8
        if not varies:
            return
        self.loops |= name in ("while", "scan")
        self.hides_rules |= eqn.primitive not in _KNOWN
        is_branch = name in _BRANCHES or (
            name in _COMPARISONS
            and _spacing(eqn.invars[0])
            and not _spacing(eqn.outvars[0])
        )
        self.branches |= bool(is_branch)
        self.kinked |= bool(is_branch) or name in _POWERS
        if name == "convert_element_type" or name.endswith("callback"):
            self.narrowest = max([self.narrowest, *map(_spacing, eqn.outvars)])


def _spacing(atom: Any) -> float:
    """Give the relative spacing of a float's dtype, and 0 for any other."""
    dtype = getattr(atom.aval, "dtype", bool)
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0.0
