"""Call a user's function on copies, and refuse an assignment that its caller would not see.

Every transform calls its function through a `Watch`. Compiled code pays nothing for that.
"""

import contextlib
import contextvars
import functools
import re
import types
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.tree_util as jtu

from leafwise._core.leaves import is_jax_array, is_node
from leafwise._core.statics import freeze
from leafwise._core.traversal import steps_of
from leafwise._transforms._contents import COLLECTIONS, WHOLE, contents, variables
from leafwise._transforms._graph import any_leaf, build, split
from leafwise._transforms._jax_internals import ends_with_this_trace, is_eager, origins
from leafwise._transforms._naming import Arguments
from leafwise._transforms._per_function import name_of, state_of
from leafwise._transforms._snapshot import (
    Change,
    Snapshot,
    Spot,
    equivalent,
    has_fields,
    holds,
    leaves_of,
    path_to,
)

_MOST_PATHS = 5

# The objects of the compiled function or loop that is being traced, by `id`.
_enclosing = contextvars.ContextVar[Container[int]]("enclosing", default=())


class Watch:
    """One call of a user's function.

    Args:
        function: The function. With an owner it is that owner's method, or `None` for the
            owner itself.
        copy: Gives new copies of `(owner, args, kwargs)`, and their objects.
        once: Whether this one call stands for many, or for none. Then it also matters what
            the function does to the caller's own objects.
    """

    def __init__(self, function: Any, copy: Callable[[], Any], *, once: bool) -> None:
        self._given = function, copy
        self.call, self.objects = copy()
        if (owner := self.call[0]) is not None:
            function = owner if function is None else types.MethodType(function, owner)
        self.function, self.name, self._once = function, name_of(function), once
        named = [Arguments.of(call, function) for call in (self.call, copy()[0])]
        roots = [(name, x, twin) for (name, x), (_, twin) in zip(*named, strict=True)]
        if owner is None:
            state = state_of(function)
            roots[0] = "self", state, state
        if once:
            roots.append(("", inner := getattr(function, "__func__", function), inner))
        see = functools.partial(variables, with_globals=True) if once else lambda _: {}
        self.before = Snapshot(roots, see, _enclosing.get() if once else ())
        self._keys = {
            spot: _key(spot.value)
            for spot in self.before.spots.values()
            if once and spot.outermost_plain() is spot
        }

    def run(self, traced: Any = ()) -> Any:
        """Call the function. JAX knows `traced` as `*arrays`, which its errors must not say."""
        token = _enclosing.set(self.before.spots if self._once else _enclosing.get())
        try:
            result = self.function(*self.call[1], **self.call[2] or {})
        except Exception as error:
            is_ours = error.args and f"tracing the function {self.name} " in str(error)
            if is_ours and isinstance(error, jax.errors.JAXTypeError | IndexError):
                error.args = (self._with_names(str(error), traced),)
            self._compare()
            self.undo()
            raise
        finally:
            _enclosing.reset(token)
        self._compare()
        for change in self.shared_changes:
            if _holds_a_tracer(change.new):
                raise self.refusal(
                    f"stores a traced array at {change.path}, but it would stay a tracer: "
                    f"{_why_shared(change.spot)}"
                )
        return result

    def _with_names(self, message: str, traced: Any) -> str:
        leaves = {
            "arrays" + "".join(f"[{step}]" for step in steps_of(path)): leaf
            for path, leaf in jtu.tree_leaves_with_path(traced)
        }
        named = Arguments.of(self._given[1]()[0], self.function)
        return re.sub(
            r"\barrays(\[\d+\])+",
            lambda found: path_to(leaves.get(found[0], found), named) or found[0],
            message,
        )

    def _compare(self) -> None:
        """Sort what the function did into changes to copies and to the caller's own objects."""
        self.changed_statics = [s for s, key in self._keys.items() if _key(s.value) != key]
        self.changes: list[Change] = []
        self.shared_changes: list[Change] = []
        for change in self.before.changes():
            if not change.spot.shared:
                self.changes += () if change.is_cache() else [change]
            elif not _holds_a_tracer(change.new):
                # In a plain object, the key says what counts: a logger's own notes do not.
                plain = change.spot.outermost_plain()
                if plain in self.changed_statics or (
                    self._once and not plain and change.matters()
                ):
                    self.shared_changes.append(change)
            elif change.is_cache():
                change.undo()  # It is computed again when it is next read.
            elif self._once or not _is_bare(change.spot):
                self.shared_changes.append(change)

    def undo(self) -> None:
        """Give the caller's own objects their old values back."""
        for change in self.shared_changes:
            change.undo()

    def refusal(self, text: str) -> TypeError:
        """Undo what the function did, and give the error for it."""
        self.undo()
        return TypeError(f"{self.name} {text}")

    def inspect(self, verb: str, named: Arguments) -> Snapshot:
        """Look at what leaves the trace, and refuse a tracer where JAX will not find it."""
        try:
            leaves, _, graph = split([tree for _, tree in named], any_leaf)
        except Exception:
            self.undo()
            named.explain_error(any_leaf)
            raise
        pairs = zip(named, build(graph, leaves)[0], strict=True)
        roots = [(name, tree, twin) for (name, tree), twin in pairs]
        after = Snapshot(roots, functools.partial(variables, with_globals=False))
        for spot, step in _hidden_tracers(after):
            raise self.refusal(
                f"{verb} a traced array at {spot.path(step)}, but it would stay a tracer: "
                f"{_why_shared(spot)}"
            )
        return after

    def memos(self) -> list[Change]:
        """Pick the new entries of dicts in static fields, which are always written back."""
        return [c for c in self.changes if c.step is WHOLE and c.fills_a_memo()]

    def refuse_lost(
        self, result: Any, written: Sequence[Change] = (), also: str = ""
    ) -> None:
        """Refuse the assignments that are neither `written` back nor carried by `result`."""
        lost = self._lost(result, set(map(id, written)))
        if any(lost.values()) and (not self._once or is_eager()):
            with contextlib.suppress(TypeError):  # What can't be traced stays refused.
                traced = self._lost_when_traced()
                lost = {
                    path: doubt
                    for path, doubt in lost.items()
                    if path in traced or not doubt
                }
        if lost:
            raise self.refusal(
                f"changes {_listed(list(lost))}, but only on a copy of its argument, so the "
                f"caller would never see that. Return the changed object, {also}or change a copy."
            )

    def _lost(self, result: Any, written: Container[int]) -> dict[str, bool]:
        """Give the path of each lost assignment, and whether the result has its class.

        The result carries an assignment if it holds the changed object, or a new one of that
        class that is made from the new value, as after `tree.where` or a loop.
        """
        after = self.inspect("returns", Arguments([("result", result)])).spots
        is_computed = (
            ends_with_this_trace if self._once and not is_eager() else is_jax_array
        )

        @functools.cache
        def successors(cls: type) -> tuple[list[Spot], Container[int]]:
            new = [s for i, s in after.items() if i not in self.before.spots]
            new = [spot for spot in new if type(spot.value) is cls]
            return new, origins(leaves_of([spot.value for spot in new]))

        lost = {}
        for change in self.changes:
            field = change.step
            for owner in change.spot.lineage():
                if id(owner.value) in after or has_fields(owner.value):
                    break
                field = owner.step
            else:
                continue  # A bare dict or list is a copy, as under `jax.jit`.
            if id(owner.value) in after or id(change) in written or not change.matters():
                continue
            others, made_from = successors(type(owner.value))
            old = set(map(id, leaves_of(change.old))) if change.step is WHOLE else ()
            if sources := [
                x for x in leaves_of(change.new) if is_computed(x) and id(x) not in old
            ]:
                is_carried = any(id(x) in made_from for x in sources)
            else:  # A constant leaves no record. It is there, or an array has its place.
                value = contents(owner.value).get(field)
                found = [other.contents.get(field) for other in others]
                is_carried = any(equivalent(x, value) for x in found) or any(
                    map(is_jax_array, leaves_of(found))
                )
            if not is_carried:
                lost[change.path] = bool(others)
        return lost

    def _lost_when_traced(self) -> Container[str]:
        """Trace the call once more, since `vmap` and `grad` keep no record of origins."""
        function, copy = self._given
        leaves, _, graph = split(copy()[0], any_leaf)
        lost: list[str] = []

        def trace(arrays: dict[int, Any]) -> None:
            traced = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
            watch = Watch(function, lambda: build(graph, traced), once=True)
            lost.extend(watch._lost(watch.run(), ()))
            watch.undo()

        with jax.disable_jit(False):
            jax.eval_shape(trace, {i: x for i, x in enumerate(leaves) if is_jax_array(x)})
        return lost

    def refuse_shared_changes(self, *, memos: bool) -> None:
        """Refuse changes to the caller's objects, for a branch or a body that is traced once."""
        wrong = [c for c in self.shared_changes if not (memos and c.fills_a_memo())]
        # Nothing shows what a generator, say, did to itself.
        seen = {change.spot.outermost_plain() for change in self.shared_changes}
        unseen = [spot for spot in self.changed_statics if spot not in seen]
        if paths := [change.path for change in wrong] + [spot.path() for spot in unseen]:
            raise self.refusal(
                f"changes {_listed(paths)}, which would happen once while tracing, and not "
                f"each time that it runs: {_why_shared(wrong[0].spot if wrong else unseen[0])}"
            )


def _listed(paths: Sequence[str]) -> str:
    """Join the first few of `paths`."""
    more = f" and {len(paths) - _MOST_PATHS} more" if len(paths) > _MOST_PATHS else ""
    return ", ".join(paths[:_MOST_PATHS]) + more


def _key(value: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError):  # A closure may hold anything.
        return freeze(value)


def _is_bare(spot: Spot) -> bool:
    return all(issubclass(type(each.value), COLLECTIONS) for each in spot.lineage())


def _hidden_tracers(snapshot: Snapshot) -> list[tuple[Spot, Any]]:
    return [
        (spot, step)
        for spot in (*snapshot.spots.values(), *snapshot.passed.values())
        if spot.shared
        for step, part in spot.contents.items()
        if holds(part, ends_with_this_trace)
    ]


def _holds_a_tracer(value: Any) -> bool:
    return bool(_hidden_tracers(Snapshot([("", box := [value], box)])))


def _why_shared(spot: Spot) -> str:
    """Give the cause and the repair for a change to an object that JAX does not copy."""
    lineage = [each for each in spot.lineage() if each.shared]
    outermost = lineage[-1].value
    name = type(outermost).__name__
    if isinstance(outermost, types.FunctionType | functools.partial | types.MethodType):
        return (
            "JAX does not look inside a function. Pass the object as an argument and return "
            "it, or bind arrays with leafwise.partial."
        )
    if is_node(outermost):
        return (
            f"JAX does not trace this {name}. Keep it in a data field of an argument that is "
            "traced, and return that."
        )
    return (
        f"the class {name} is no pytree, so JAX does not look inside. Define it with "
        "leafwise.define, or wrap the object in leafwise.PyTreeProxy."
    )
