"""What a jaxpr shows: which computation it is, and how precise."""

import enum
import functools
import hashlib
import itertools
import types
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import Mesh, Sharding

from leafwise._core.leaves import is_key
from leafwise._core.statics import Identity
from leafwise.optimize._objective._internals import forget_narrowing

# The derivatives of these primitives are JAX's own, so the jaxpr determines them.
_KNOWN = frozenset(
    value
    for module in (jax.lax, jax.lax.linalg, core.primitives)
    for value in vars(module).values()
    if isinstance(value, core.Primitive) and not value.name.startswith("custom_")
)
_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")
_PLAIN = (int, str, type(None), np.dtype, enum.Enum, Sharding, Mesh)


class Survey:
    """One pass over a jaxpr and those inside it.

    Attributes:
        key: Equal for two jaxprs only if they compute the same from their inputs.
        hides_rules: Whether derivatives depend on Python code that the key does not show.
        holds_objects: Whether the key holds a user's object, such as a callback.
        calls_back: Whether it needs the result of a callback.
        narrowest: The spacing of the coarsest float that a varying value is rounded to.
        wide_draws: Whether it draws 64-bit random numbers.
        primitives: The names of its operations.
        conversions: Weak references to the NumPy constants that JAX may have narrowed.
        data: The NumPy constants that are part of the code, as those of inner jaxprs are.
    """

    def __init__(self, jaxpr: Any, varying: Sequence[bool], conversions: list[Any]) -> None:
        self.conversions = conversions
        self.data: list[np.ndarray] = []
        self.primitives: set[str] = set()
        self.hides_rules = self.holds_objects = self.wide_draws = False
        self.narrowest = 0.0
        self.key = self._jaxpr(jaxpr, varying)
        self.calls_back = not self.primitives.isdisjoint({"pure_callback", "io_callback"})

    def _jaxpr(self, jaxpr: Any, varying: Sequence[bool]) -> Hashable:
        moving = set(itertools.compress(jaxpr.invars, itertools.cycle(varying)))
        numbers = {var: n for n, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}
        parts: list[Hashable] = [tuple(var.aval for var in numbers)]

        def name(atom: Any) -> Hashable:
            if isinstance(atom, core.Literal):
                return atom.aval, self._constant(atom.val)
            return numbers[atom]

        for eqn in jaxpr.eqns:
            flags = [type(a) is not core.Literal and a in moving for a in eqn.invars]
            self._note(eqn, any(flags))
            if any(flags):
                moving.update(eqn.outvars)
                # In a loop, any part of the carry may come to vary.
                flags = flags if eqn.primitive is core.primitives.jit_p else [True]
            # A rule does not run in this program. `hides_rules` covers its derivatives.
            is_custom = eqn.primitive.name.startswith("custom_")
            settings = [
                (key, self._setting(value, flags))
                for key, value in eqn.params.items()
                if not (is_custom and key in _RULES)
            ]
            # The context holds the settings of the random generator, among others.
            parts.append((eqn.primitive, eqn.ctx, *map(name, eqn.invars), *settings))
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
        origin = value if type(value) is types.FunctionType else type(value)
        if str(origin.__module__).split(".")[0] in ("jax", "jaxlib"):
            is_function = origin is value and not value.__closure__
            if is_function or (isinstance(value, Hashable) and not callable(value)):
                return value
        # `==` on a user's object, such as a callback, need not cover what it does.
        self.holds_objects = True
        return Identity(value)

    def _constant(self, value: Any) -> Hashable:
        narrowed = forget_narrowing(value)
        array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
        if isinstance(value, np.ndarray) and value.ndim:
            self.data.append(array)
            self.conversions += narrowed
        return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()

    def _note(self, eqn: Any, varies: bool) -> None:
        self.primitives.add(name := eqn.primitive.name)
        self.hides_rules |= eqn.primitive not in _KNOWN
        if name.startswith(("random_", "rng_")):
            is_double = any(var.aval.dtype == np.float64 for var in eqn.outvars)
            self.wide_draws |= is_double or eqn.params.get("bit_width") == 64
        if varies and (name == "convert_element_type" or name.endswith("callback")):
            spacings = [spacing(getattr(var.aval, "dtype", bool)) for var in eqn.outvars]
            self.narrowest = max([self.narrowest, *spacings])


@functools.cache
def spacing(dtype: Any) -> float:
    """Give the relative spacing of a float's dtype, and 0 for any other."""
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0.0
