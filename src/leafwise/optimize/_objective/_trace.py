"""A function as a pure computation, whose constants have become arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from leafwise.optimize._objective._internals import forget_narrowing, jaxpr_of
from leafwise.optimize._objective._survey import Survey

# Beyond this many, numbers stay in the code, where equal layers can share a kernel.
_MAX_LIFTED_NUMBERS = 256


class Trace(NamedTuple):
    """A jaxpr of `(*numbers, *constants, *inputs)`, and private copies of its constants.

    The first of `constants` is the vector of the Python floats that the function used.
    """

    jaxpr: Any
    constants: list[Any]
    survey: Survey

    @staticmethod
    def of(function: Callable[..., Any], inputs: Sequence[Any], varying: int) -> "Trace":
        """Trace `function` afresh on these types. The last `varying` inputs are parameters."""
        trace = _once(function, inputs, varying)
        if any(reference() is not None for reference in trace.survey.conversions):
            # An older trace holds these arrays, so they may be rounded or outdated. JAX has
            # forgotten them by now. Naming the default device changes only its cache key, so
            # that it traces inner functions anew.
            with jax.default_device(jax.default_device.value or jax.local_devices()[0]):
                trace = _once(function, inputs, varying)
        return trace

    def __call__(self, constants: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        """Run the computation, as part of another trace."""
        numbers, *arrays = constants
        arrays = [*(jnp.unstack(numbers) if len(numbers) else ()), *arrays, *inputs]
        # Converting here spares a wider copy of the data, and a program that makes it.
        converted = [
            each if each.dtype == var.aval.dtype else each.astype(var.aval.dtype)
            for each, var in zip(arrays, self.jaxpr.invars, strict=True)
        ]
        return jax.core.eval_jaxpr(self.jaxpr, (), *converted)


def _once(function: Callable[..., Any], inputs: Sequence[Any], varying: int) -> Trace:
    (jaxpr, constants), new_var = jaxpr_of(function, inputs), core.gensym()
    lifted: dict[Any, float] = {}

    def lift(atom: Any) -> Any:
        """Make an argument of a float in the code, so that another value compiles nothing."""
        if type(atom) is not core.Literal:
            return atom
        forget_narrowing(atom.val)
        aval: Any = atom.aval
        if aval.dtype.kind == "f" and len(lifted) < _MAX_LIFTED_NUMBERS:
            lifted[var := new_var(aval)] = float(atom.val)
            return var
        is_view = isinstance(atom.val, np.ndarray)
        return core.Literal(atom.val.copy(), aval) if is_view else atom

    eqns = [eqn.replace(invars=list(map(lift, eqn.invars))) for eqn in jaxpr.eqns]
    outputs = list(map(lift, jaxpr.outvars))
    variables = [*lifted, *jaxpr.constvars, *jaxpr.invars]
    info = jaxpr.debug_info.with_unknown_names()
    opened = core.Jaxpr((), variables, outputs, eqns, jaxpr.effects, info)
    narrow = [reference for c in constants for reference in forget_narrowing(c)]
    copies = [np.array(c) if isinstance(c, np.ndarray) else c for c in constants]
    numbers = np.array(list(lifted.values()), jax.dtypes.canonicalize_dtype(float))
    flags = [False] * (len(variables) - varying) + [True] * varying
    return Trace(opened, [numbers, *copies], Survey(opened, flags, narrow))
