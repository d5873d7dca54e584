"""Tell of a change to an argument that its caller will not see, and of a hidden tracer.

All of this runs while tracing, so a call of compiled code pays nothing for it.
"""

import enum
import functools
import itertools
import re
import types
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.tree_util as jtu

from leafwise._core.fields import disposable_names
from leafwise._core.leaves import Key, is_jax_array, is_node, is_numeric, is_traced
from leafwise._core.support import signature_of, warn
from leafwise._core.traversal import Form, Path, flatten, steps_of
from leafwise._transforms._contents import ABSENT, is_atom
from leafwise._transforms._jax_internals import ends_with_this_trace, origins
from leafwise._transforms._snapshot import Change, Snapshot, Spot
from leafwise._transforms._transformed import Transformed

_MOST_PATHS = 5


class Watch:
    """One call of a user's function, on copies of `(owner, args, kwargs)`.

    `make_call` unflattens these, and is called twice. Without an owner, `self` stands for
    the object that `function` is, or is bound to.
    """

    def __init__(self, function: Any, name: str, make_call: Callable[[], Any]) -> None:
        self.function = function
        self.name = name
        (owner, *arguments), (twin, *twins) = make_call(), make_call()
        self._closes_over_a_pytree = False
        if owner is None:
            owner = twin = _state_of(function)
            self._closes_over_a_pytree = is_node(owner)
        self.call = owner, *arguments
        self.before = Snapshot(self.call, (twin, *twins))

    def run(self, traced: tuple[Any, ...]) -> Any:
        """Call the function. JAX knows `traced` as `*arrays`, which its errors must not say."""
        _, args, kwargs = self.call
        try:
            return self.function(*args, **kwargs or {})
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            if error.args and f"tracing the function {self.name} " in str(error):
                error.args = (self._with_names(str(error), traced),)
            raise

    def _with_names(self, message: str, traced: tuple[Any, ...]) -> str:
        paths = {}
        for spot in reversed(self.before.spots):
            for key, value in spot.contents.items():
                for leaf in (
                    [value] if id(value) in self.before.numbers else flatten(value)[0]
                ):
                    paths[id(leaf)] = (*spot.path, key)
        names = {
            "arrays" + "".join(f"[{step}]" for step in steps_of(path)): self.spell(
                paths[id(leaf)]
            )
            for path, leaf in jtu.tree_leaves_with_path(traced)
            if id(leaf) in paths
        }
        pattern = r"\barrays(\[\d+\])+"
        return re.sub(pattern, lambda found: names.get(found[0], found[0]), message)

    def spell(self, path: Path) -> str:
        """Spell a path into the call with the name of the parameter: `state.layers[0]`."""
        return spelled(path, parameter_names(self.function))

    def listed(self, changes: Collection[Change]) -> str:
        """Spell the first few paths of `changes`."""
        paths = [self.spell(change.path) for change in changes]
        more = f" and {len(paths) - _MOST_PATHS} more" if len(paths) > _MOST_PATHS else ""
        return ", ".join(paths[:_MOST_PATHS]) + more

    def opaque_changes(self, changes: list[Change], *, blanks: bool) -> list[Change]:
        """Pick the changes to the caller's own objects. Filled `blanks` may be caches."""
        return [
            change
            for change in changes
            if change.spot.opaque
            and change.matters()
            and (
                not change.fills_a_blank()
                or (blanks and not _looks_like_a_cache(change))
                or _holds_a_tracer(change)
            )
        ]

    def why_opaque(self, change: Change) -> str:
        """Give the cause and the repair for a change to an object that JAX can't look into."""
        if change.path[0].idx == 0 and self._closes_over_a_pytree:
            return "JAX does not pass the function along. Make its state an argument."
        return _why_opaque(self.before, change.spot)

    def returned(self, result: Any, leaves: list[Any], form: Form) -> Snapshot:
        """Look at `result`, and refuse it if it holds a tracer where JAX will not find it."""
        after = Snapshot(result, form.unflatten(leaves), closures=True)
        for spot, path in _hidden_tracers(after):
            if result is self.call:
                text = f"{self.name} stores a traced array at {self.spell(path)}, but"
            else:
                text = (
                    f"{self.name} returns a traced array at result{jtu.keystr(path)}, but"
                )
            if any(type(s.value) is types.FunctionType for s in after.lineage(spot)):
                warn(
                    f"{text} a function only closes over it, and can't use it after the "
                    "trace. Bind the array with leafwise.partial."
                )
                break
            self.before.restore_opaque()
            raise TypeError(f"{text} it would stay a tracer: {_why_opaque(after, spot)}")
        return after

    def refuse_stored_tracers(self) -> None:
        """Refuse a tracer that was left in one of the caller's own objects."""
        for change in self.before.changes():
            if change.spot.opaque and _holds_a_tracer(change):
                self.before.restore_opaque()
                raise TypeError(
                    f"{self.name} stores a traced array at {self.spell(change.path)}, but "
                    f"it would stay a tracer: {self.why_opaque(change)}"
                )

    def tell(
        self, after: Snapshot, repair: str, *, kept: Collection[int] | None = None
    ) -> None:
        """Warn of each change that does not reach the caller through the result.

        Control flow gives `kept`, the positions of the arguments that the caller keeps. To
        change the copy of any other, such as a carry, is harmless.
        """
        changes = self.before.changes()
        if opaque := self.opaque_changes(changes, blanks=kept is not None):
            message = (
                f"{self.name} changes {self.listed(opaque)}, which happens once while tracing, "
                f"and not each time that it runs: {self.why_opaque(opaque[0])}"
            )
            if kept is not None and any(_is_computed_state(c, after) for c in opaque):
                self.before.restore_opaque()
                raise TypeError(message)
            warn(message)
        successors = functools.cache(functools.partial(self._successors, after))
        lost = [
            change
            for change in changes
            if not change.spot.opaque
            and (kept is None or change.path[1].idx in kept)
            and change.matters()
            and not _is_returned(change, after, successors)
        ]
        self.warn_of_lost(lost, repair)

    def warn_of_lost(self, lost: list[Change], repair: str) -> None:
        """Warn of these changes to copies, if there are any."""
        if lost:
            warn(
                f"{self.name} changes {self.listed(lost)}, but only on a copy of its "
                f"argument, so the caller will never see that. {repair}"
            )

    def _successors(
        self, after: Snapshot, cls: type, key: Key | None, removed: bool
    ) -> tuple[bool, set[int] | None]:
        """Tell whether the result has a new `cls` so changed, and its `origins` at `key`."""
        spots = [
            spot
            for spot in after.spots
            if type(spot.value) is cls
            and id(spot.value) not in self.before.numbers
            and (key is None or (key in spot.contents) != removed)
        ]
        values = [s.value if key is None else s.contents.get(key) for s in spots]
        return bool(spots), origins(flatten(values)[0])


def _is_returned(change: Change, after: Snapshot, successors: Callable[..., Any]) -> bool:
    """Tell whether the result has the changed object, or a successor made from it."""
    if id(change.spot.value) in after.numbers:
        return True
    found, made_from = successors(type(change.spot.value), change.key, change.new is ABSENT)
    sources = {id(leaf) for leaf in flatten(change.new)[0] if is_traced(leaf)}
    if not sources or made_from is None:  # Nothing shows where the value has gone.
        return bool(found)
    return not sources.isdisjoint(made_from)


def _state_of(function: Any) -> Any:
    if issubclass(type(function), Transformed) and not is_node(function):
        return _state_of(function.__wrapped__)
    if type(function) is types.MethodType:
        return function.__self__
    if isinstance(function, functools.partial):
        return functools.partial(function.func, *function.args, **function.keywords)
    return None if type(function) in weakref.ProxyTypes else function


def parameter_names(function: Any) -> list[str]:
    """List the positional parameters of `function`. The last may be `*args`."""
    try:
        parameters = signature_of(function).parameters.values()
    except (TypeError, ValueError):
        return ["*args"]
    return [
        "*" * (p.kind is p.VAR_POSITIONAL) + p.name
        for p in parameters
        if p.kind < p.KEYWORD_ONLY
    ]


def spelled(path: Path, parameters: list[str]) -> str:
    """Spell a path into `(owner, args, kwargs)`, given the function's `parameter_names`."""
    if path[0].idx == 0:
        return f"self{jtu.keystr(path[1:])}"
    if path[0].idx == 2:
        return f"{path[1].key}{jtu.keystr(path[2:])}"
    position, last = path[1].idx, len(parameters) - 1
    name = parameters[min(position, last)] if parameters else "args"
    if name.startswith("*"):
        name = f"{name[1:]}[{position - last}]"
    return name + jtu.keystr(path[2:])


@jtu.register_pytree_with_keys_class
class NamedCall:
    """`(owner, args, kwargs)` as a tree whose paths are `spelled`. It is meant for errors."""

    def __init__(self, call: Any, function: Any) -> None:
        owner, args, kwargs = call
        parameters = parameter_names(function)
        paths = [(jtu.SequenceKey(1), jtu.SequenceKey(n)) for n in range(len(args))]
        names = [spelled(path, parameters) for path in paths]
        self._parts = [("self", owner), *zip(names, args, strict=True)]
        self._parts += (kwargs or {}).items()

    def tree_flatten_with_keys(self) -> tuple[list[tuple[str, Any]], tuple[str, ...]]:
        """Give each argument with its name."""
        return self._parts, tuple(name for name, _ in self._parts)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Any) -> "NamedCall":
        """Rebuild the call."""
        call = object.__new__(cls)
        call._parts = list(zip(names, values, strict=True))
        return call


def _hidden_tracers(snapshot: Snapshot) -> Iterator[tuple[Spot, Path]]:
    for spot in snapshot.spots:
        for key, value in spot.contents.items() if spot.opaque else ():
            if is_jax_array(value) or isinstance(type(value), enum.EnumType):
                if any(map(ends_with_this_trace, flatten(value)[0])):
                    yield spot, (*spot.path, key)


def warn_of_hidden_tracer(aux: Any, leaves: list[Any], form: Form) -> None:
    """Warn of a tracer that leaves `grad` inside a leaf of `aux`, where JAX can't find it."""
    if all(map(is_atom, leaves)):
        return
    after = Snapshot(aux, form.unflatten(leaves))
    for spot, path in itertools.islice(_hidden_tracers(after), 1):
        warn(
            f"The traced array at aux{jtu.keystr(path)} stays a tracer after filter_grad: "
            f"{_why_opaque(after, spot)}"
        )


def _holds_a_tracer(change: Change) -> bool:
    return any(_hidden_tracers(Snapshot(box := [change.new], box)))


def _why_opaque(snapshot: Snapshot, spot: Spot) -> str:
    *_, outermost = (each.value for each in snapshot.lineage(spot) if each.opaque)
    name = type(outermost).__name__
    if type(outermost) in (types.MethodType, functools.partial):
        return f"JAX does not look inside this {name}. Bind arrays with leafwise.partial."
    if is_node(outermost):
        return f"this {name} is a static value. Keep it in a data field."
    return (
        f"the class {name} is no pytree, so JAX does not look inside. Define it with "
        "leafwise.define, or wrap the object in leafwise.PyTreeProxy."
    )


def _looks_like_a_cache(change: Change) -> bool:
    """Tell a filled blank that is private, is named as a cache, or is a function's own."""
    return (
        change.path[0].idx == 0
        or bool(re.search(r"\._|cache\[", jtu.keystr(change.path)))
        or getattr(change.key, "name", None) in disposable_names(type(change.spot.value))
    )


def _is_computed_state(change: Change, after: Snapshot) -> bool:
    """Tell whether a changed number is returned as data, which no loop or branch gets right.

    One in a static field may be a note that no result depends on, such as a count of traces.
    """
    number = after.numbers.get(id(change.spot.value))
    if number is None or not is_numeric(change.new) or change.fills_a_blank():
        return False
    leaves = set(map(id, flatten(after.spots[0].value)[0]))
    return any(id(spot.value) in leaves for spot in after.lineage(after.spots[number]))
