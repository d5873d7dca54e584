"""Name a function, and spell paths into a call of it, which is `(owner, args, kwargs)`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax.tree_util as jtu

from leafwise._core.support import signature_of
from leafwise._core.traversal import Path, entries_of, flatten

_UNKNOWN = inspect.signature(lambda *args, **kwargs: None)
_OF_ARRAYS = inspect.signature(lambda *arrays: None)


def name_of(fun: Any) -> str:
    """Give a name for `fun`, for messages."""
    while type(fun) is functools.partial:
        fun = fun.func
    return getattr(fun, "__name__", type(fun).__name__)


def name_after(traced: Any, function: Any, name: str = "") -> Any:
    """Make JAX's errors about `traced`, a function of `*arrays`, point at `function`."""
    traced.__name__ = traced.__qualname__ = name or name_of(function)
    vars(traced).update(__signature__=_OF_ARRAYS, __wrapped__=function)
    return traced


def parameters_of(function: Any) -> list[inspect.Parameter]:
    """List the parameters of `function`."""
    try:
        return list(signature_of(function).parameters.values())
    except (TypeError, ValueError):  # It is written in C.
        return list(_UNKNOWN.parameters.values())


def parameter_names(function: Any) -> list[str]:
    """List the positional parameters of `function`. The last may be `*args`."""
    positional = [p for p in parameters_of(function) if p.kind < p.KEYWORD_ONLY]
    return ["*" * (p.kind is p.VAR_POSITIONAL) + p.name for p in positional]


def _name_at(position: int, parameters: list[str]) -> str:
    last = len(parameters) - 1
    name = parameters[min(position, last)] if parameters else "args"
    return f"{name[1:]}[{position - last}]" if name.startswith("*") else name


def spelled(path: Path, parameters: list[str]) -> str:
    """Spell a path into `args` or `kwargs`, given the function's `parameter_names`."""
    name = path[1].key if path[0].idx == 2 else _name_at(path[1].idx, parameters)
    return name + jtu.keystr(path[2:])


class Arguments(list[tuple[str, Any]]):
    """Each argument with its name. As a tree, its paths read `state.layers[0]`."""

    @classmethod
    def of(cls, call: Any, function: Any) -> "Arguments":
        """Name the parts of a call of `function`."""
        owner, args, kwargs = call
        parameters = parameter_names(function)
        named = [(_name_at(i, parameters), value) for i, value in enumerate(args)]
        return cls([("self", owner), *named, *(kwargs or {}).items()])

    def explain_error(self, is_dynamic: Callable[[Any], bool]) -> None:
        """Raise the error of a cycle or of an unfit static again, this time with its path."""
        entries_of(*flatten(self), is_dynamic)


jtu.register_pytree_with_keys(
    Arguments,
    lambda named: (named, tuple(name for name, _ in named)),
    lambda names, values: Arguments(zip(names, values, strict=True)),
)
