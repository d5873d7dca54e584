"""Call a user's function on copies, and refuse an assignment that its caller would not see.

Every transform calls its function through a `Watch`. Compiled code pays nothing for that.

The function may change two kinds of object. A change to a *copy* of an argument must be
returned or written back. A change to a *shared* object, such as a static or one in a closure,
reaches the caller by itself, but only while the function is traced, and must hold no tracer.
"""

import contextlib
import contextvars
import functools
import re
import textwrap
import types
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from leafwise._core.leaves import is_inexact, is_jax_array, is_node, is_traced
from leafwise._core.statics import freeze
from leafwise._core.traversal import steps_of
from leafwise._transforms._callables import state_of, unwrapped
from leafwise._transforms._contents import COLLECTIONS, WHOLE, contents, write
from leafwise._transforms._graph import build, leaves_of, split
from leafwise._transforms._jax_internals import ends_with_this_trace, is_eager, origins
from leafwise._transforms._naming import Arguments, name_of
from leafwise._transforms._snapshot import Change, Snapshot, Spot, equivalent, has_fields

# The call that is under way, of which a new one is a part.
_enclosing = contextvars.ContextVar["Watch | None"]("enclosing", default=None)


class Watch:
    """One call of a user's function, which the constructor makes.

    Args:
        function: The function. With an owner it is that owner's method, or `None` for the
            owner itself.
        copy: Gives new copies of `(owner, args, kwargs)`, and their objects.
        traced: The arguments that JAX knows as `*arrays`, if this one call stands for many,
            or for none. Then it also matters what the function does to shared objects.
    """

    def __init__(self, function: Any, copy: Callable[[], Any], traced: Any = None) -> None:
        self._given, self._once = (function, copy), traced is not None and not is_eager()
        (owner, args, kwargs), self.objects = copy()
        code = getattr(function, "__func__", function)
        beside = [("self", state_of(function)), ("", code), ("", unwrapped(code))]
        if owner is not None:
            function = owner if function is None else types.MethodType(function, owner)
        self._function, self.name = function, name_of(function)
        self.arguments = Arguments.of((owner, args, kwargs), function)
        twins = [twin for _, twin in self.copy_arguments()]
        outer: Container[int] = each._guarded if (each := _enclosing.get()) else ()
        self.before = Snapshot(self.arguments + beside, twins, self._once, outer)
        self._watched = {i: spot for i, spot in self.before.spots.items() if spot.watched}
        # A branch may not change the objects of the compiled function or loop around it.
        self._guarded: Container[int] = self._watched if self._once else outer
        keys = {spot: key_of(spot.value) for spot in _plain(self.before) if self._once}
        self.new_statics: list[tuple[Any, Any]] = []
        """The plain objects that leave the call and did not enter it, with their keys."""
        self.assigned: dict[type, str] = {}
        """For each class whose fields were assigned on a copy, a clause that says where."""
        # Such a class from each transform inside the call, and the tracers that it gave.
        self._inner_results: list[tuple[type, list[Any]]] = []
        self._trace = get_opaque_trace_state()

        token = _enclosing.set(self)
        try:
            self.result = function(*args, **kwargs or {})
        except Exception as error:
            is_ours = error.args and f"tracing the function {self.name} " in str(error)
            if is_ours and isinstance(error, jax.errors.JAXTypeError | IndexError):
                error.args = (self._with_names(str(error), traced),)
            self._compare(keys)
            self.undo()
            raise
        finally:
            _enclosing.reset(token)
        self._compare(keys)
        for change in filter(_keeps_a_tracer, self.shared_changes):
            raise self._stays_a_tracer("stores", change.spot, change.step)

    def copy_arguments(self) -> Arguments:
        """Give new copies of the arguments, as they were before the call."""
        return Arguments.of(self._given[1]()[0], self._function)

    def _with_names(self, message: str, traced: Any) -> str:
        """Replace each `arrays[3]` in one of JAX's errors by the path that the user knows."""
        leaves = {
            "arrays" + "".join(f"[{step}]" for step in steps_of(path)): leaf
            for path, leaf in jax.tree.leaves_with_path(traced)
        }
        return re.sub(
            r"\barrays(\[\d+\])+",
            lambda found: self.before.path_to(leaves.get(found[0], found)) or found[0],
            message,
        )

    def _compare(self, keys: dict[Spot, Any]) -> None:
        """Sort what the function did into `changes` to copies, and `shared_changes`."""
        found = [change for spot in self._watched.values() for change in spot.changes()]
        self.changes = [c for c in found if not (c.spot.shared or c.is_cache())]
        leaks, others = [], []
        for change in (c for c in found if c.spot.shared):
            is_bare = all(
                issubclass(type(s.value), COLLECTIONS) for s in change.spot.lineage()
            )
            if not _keeps_a_tracer(change):
                others.append(change)
            elif change.is_cache():  # It is computed again when it is next read.
                write(change.spot.value, change.step, change.old)
            elif self._once or not is_bare:
                leaks.append(change)
        self.changed_statics = [s for s, key in keys.items() if key_of(s.value) != key]
        counted = [c for c in others if self._once and self._counts(c, keys)]
        self.shared_changes = leaks + counted

    def _counts(self, change: Change, keys: dict[Any, Any]) -> bool:
        # In a plain object, the key says what counts: a logger's own notes do not.
        if keys.get(plain := change.spot.outermost_plain()) is not None:
            return plain in self.changed_statics
        return change.matters() and not change.is_cache()

    def undo(self) -> None:
        """Give the shared objects their old values back."""
        for change in self.shared_changes:
            write(change.spot.value, change.step, change.old)

    def _refusal(self, text: str) -> TypeError:
        self.undo()
        return TypeError(f"{self.name} {text}")

    def _stays_a_tracer(self, verb: str, spot: Spot, step: Any) -> TypeError:
        where = f"{verb} a traced array at {spot.path(step)}"
        return self._refusal(f"{where}, but it would stay a tracer: {_why_shared(spot)}")

    def inspect(self, verb: str, named: Arguments) -> Snapshot:
        """Look at what leaves the trace, and refuse a tracer where JAX will not find it."""
        try:
            leaves, _, graph = split([tree for _, tree in named])
        except Exception:
            self.undo()
            named.explain_error(lambda _: True)
            raise
        after, old = Snapshot(named, build(graph, leaves)[0], self._once), self.before.spots
        for spot, step in after.find(ends_with_this_trace):
            if spot.shared and id(spot.value) not in old:
                raise self._stays_a_tracer(verb, spot, step)
        new = [s.value for s in _plain(after) if self._once and id(s.value) not in old]
        self.new_statics += [(value, key_of(value)) for value in new]
        return after

    def refuse_lost(self, repair: str = "", *, memos: bool = True) -> list[Change]:
        """Refuse the assignments to copies that the result does not carry.

        With `memos`, give the new entries of dicts in static fields, to be written back.
        """
        filled, others = list[Change](), list[Change]()
        for change in self.changes:
            is_memo = memos and change.step is WHOLE and change.fills_a_memo()
            (filled if is_memo else others).append(change)
        carried = self._carried(others)
        if not self._once and not all(carried.values()):
            with contextlib.suppress(Exception):  # What can't be traced stays refused.
                carried |= self._carried_when_traced()
        if lost := [path for path, is_carried in carried.items() if not is_carried]:
            raise self._refusal(
                f"changes {_listed(lost)}, but only on a copy of its argument, so the caller "
                f"would never see that. Return the changed object{repair}, or change a copy."
            )
        return filled

    def _carried(self, changes: Sequence[Change]) -> dict[str, bool]:
        """Tell for the path of each assignment to a field whether the result carries it.

        It does if it holds the changed object, or a new one of that class that is made from
        the new value, as after `tree.where` or a loop.
        """
        after = self.inspect("returns", Arguments([("result", self.result)])).spots
        new = [spot for i, spot in after.items() if i not in self.before.spots]
        is_computed = ends_with_this_trace if self._once else is_jax_array

        @functools.cache
        def successors(cls: Any) -> tuple[list[Spot], Container[int]]:
            found = [spot for spot in new if type(spot.value) is cls]
            return found, origins(leaves_of([spot.value for spot in found]))

        carried = {}
        for change in filter(Change.matters, changes):
            field, is_returned = change.step, False
            for owner in change.spot.lineage():
                is_returned |= id(owner.value) in after
                if has_fields(owner.value):
                    break
                field = owner.step
            else:
                continue  # A bare dict or list is a copy, as under `jax.jit`.
            self.assigned[type(owner.value)] = f"{self.name} changes {change.path}"
            if is_returned:
                continue
            others, made_from = successors(type(owner.value))  # type: ignore[arg-type]
            old = set(map(id, leaves_of(change.old))) if change.step is WHOLE else ()
            if sources := {id(x) for x in leaves_of(change.new) if is_computed(x)} - {*old}:
                carried[change.path] = any(source in made_from for source in sources)
            else:  # A constant leaves no record. It is there, or an array has its place.
                value = contents(owner.value).get(field)
                found = [other.contents.get(field) for other in others]
                has_array = any(map(is_jax_array, leaves_of(found)))
                carried[change.path] = has_array or any(equivalent(x, value) for x in found)
        return carried

    def _carried_when_traced(self) -> dict[str, bool]:
        """Trace the call once more, since `vmap` and `grad` keep no record of origins."""
        function, copy = self._given
        leaves, _, graph = split(copy()[0])
        carried: dict[str, bool] = {}

        def trace(arrays: dict[int, Any]) -> None:
            traced = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
            watch = Watch(function, lambda: build(graph, traced), ())
            carried.update(watch._carried(watch.changes))
            watch.undo()

        arrays = {i: x for i, x in enumerate(leaves) if is_jax_array(x) or is_inexact(x)}
        with jax.disable_jit(False):
            jax.eval_shape(trace, arrays)
        return carried

    def refuse_unwritten(self) -> None:
        """Refuse a step in place that writes back nothing of what an inner transform assigned.

        The inner transform changed its own copies, and has only returned them.
        """
        leaves, objects, _ = split([change.new for change in self.changes])
        written = origins(leaves)
        classes = {type(x) for x in (*objects, *(c.spot.value for c in self.changes))}
        for cls, arrays in self._inner_results if self._once else ():
            # A constant leaves no record, so then any change to its class may be the one.
            if not (any(id(x) in written for x in arrays) if arrays else cls in classes):
                raise self._refusal(
                    f"would lose a change in spite of mutate=True: {self.assigned[cls]}, but "
                    "below another transform, which works on copies. Assign that transform's "
                    "result to a field, as in world.rows = filter_vmap(step)(world.rows), or "
                    "leave out mutate=True and use the result. For a mere trial, change a copy."
                )
        self.assigned.clear()  # All is written back.

    def refuse_shared_changes(self, *, memos: bool) -> None:
        """Refuse changes to shared objects, for a branch or a body that is traced once."""
        filled = {c.spot for c in self.shared_changes if memos and c.fills_a_memo()}
        # Beside a memo, a flag may say that it is full.
        wrong = [
            (c.spot, c.step)
            for c in self.shared_changes
            if not (c.spot in filled and (c.replaced() is None or c.replaced() is False))
        ]
        # Only its key shows what a random generator, say, did to itself.
        seen = {change.spot.outermost_plain() for change in self.shared_changes}
        wrong += [(spot, WHOLE) for spot in self.changed_statics if spot not in seen]
        if wrong:
            raise self._refusal(
                f"changes {_listed([spot.path(step) for spot, step in wrong])}, which would "
                "happen once while tracing, and not each time that it runs: "
                f"{_why_shared(wrong[0][0])}"
            )


def hand_back(given: Any, result: Any, assigned: Mapping[type, str]) -> Any:
    """Give the `result` of a transform that has `assigned` to its copies of the tree `given`.

    If those are copies of the enclosing call's objects, that call has to pass the result on.
    """
    watch = _enclosing.get()
    # With one of JAX's own transforms in between, the result can't be followed.
    if assigned and watch and watch._trace == get_opaque_trace_state():
        (leaves, objects, _), own = split([given]), set(map(id, watch.objects))
        classes = {type(each) for each in objects if id(each) in own}
        old = set(map(id, leaves))
        new = [x for x in leaves_of(result) if is_traced(x) and id(x) not in old]
        for cls in filter(classes.__contains__, assigned):
            watch.assigned[cls] = assigned[cls]
            watch._inner_results.append((cls, new))
    return result


def key_of(value: Any) -> Any:
    """Give the static key of `value`, or `None` if it has none."""
    with contextlib.suppress(TypeError, ValueError):  # A closure may hold anything.
        return freeze(value)


def _plain(snapshot: Snapshot) -> list[Spot]:
    return [s for s in snapshot.spots.values() if s.watched and s.outermost_plain() is s]


def _listed(paths: Iterable[str]) -> str:
    return textwrap.shorten(", ".join(paths), 400, placeholder=" and more")


def _keeps_a_tracer(change: Change) -> bool:
    return any(Snapshot([("", change.new)]).find(ends_with_this_trace))


def _why_shared(spot: Spot) -> str:
    """Give the cause and the repair for a change to an object that JAX does not copy."""
    outermost = [each.value for each in spot.lineage() if each.shared][-1]
    name = type(outermost).__name__
    if isinstance(outermost, types.FunctionType | functools.partial | types.MethodType):
        return (
            "JAX does not look inside a function. Pass the object as an argument and return "
            "it, or bind arrays with leafwise.partial."
        )
    if is_node(outermost):
        return (
            f"JAX does not trace this {name}. Keep it in a data field of an argument that is "
            "traced, or change a copy, and return that (under filter_grad, in aux)."
        )
    return (
        f"the class {name} is no pytree, so JAX does not look inside. Define it with "
        "leafwise.define, or wrap the object in leafwise.PyTreeProxy."
    )
