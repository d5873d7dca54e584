"""Let a selector function write `m["rate"]` for the field `m.rate`.

An instance takes no such index, so the function runs on a copy of the tree in which
proxies do. All other values in the copy are the real ones, and so are the results.
"""

from collections.abc import Callable, Container, Hashable, Mapping
from typing import Any

import jax.tree_util as jtu
import wrapt

from leafwise._core.leaves import step_of
from leafwise._core.traversal import Steps, steps_of
from leafwise._select._places import Place, editable_parts, has_parts, is_listing, search
from leafwise._select._rebuild import with_parts


class _Indexable(wrapt.CallableObjectProxy):  # type: ignore[type-arg]
    """An instance that also gives its fields as items, and notes its class when it does."""

    def __init__(self, instance: Any, indexed: set[type]) -> None:
        super().__init__(instance)
        self._self_indexed = indexed

    def __getitem__(self, index: Any) -> Any:
        instance = self.__wrapped__
        if isinstance(index, str):
            for part in editable_parts(instance, True) or ():
                if step_of(part.key) == index:
                    self._self_indexed.add(type(instance))
                    return part.value
        return instance[index]

    def __iter__(self) -> Any:
        return iter(self.__wrapped__)


# So that `jax.tree.leaves` in a selector sees through the proxy.
jtu.register_pytree_node(
    _Indexable, lambda proxy: ([proxy.__wrapped__], None), lambda _, children: children[0]
)


class ByName:
    """A selector function, for which instances of `classes`, or of all, take names."""

    def __init__(
        self,
        function: Callable[[Any], Any],
        root: Place,
        records: Container[type],
        classes: Container[type] | None = None,
    ) -> None:
        self._function, self._role = function, root.role
        self._records, self._classes = records, classes
        self.indexed: set[type] = set()
        """The classes whose fields the function has taken by name so far."""

    def __call__(self, tree: Any) -> Any:
        places = search(Place((), tree, self._role), lambda _: False, self._records)
        changes: dict[Steps, dict[Hashable, Any]] = {}
        originals: dict[int, tuple[Any, Any]] = {}
        for place, _ in reversed(list(places)):  # The root comes last.
            steps, shown = steps_of(place.path), place.value
            if steps in changes:
                shown = with_parts(shown, changes[steps], ())
            if self._takes_names(place.value):
                originals[id(shown)] = shown, place.value
                shown = _Indexable(shown, self.indexed)
            if steps and shown is not place.value:
                changes.setdefault(steps[:-1], {})[steps[-1]] = shown
            originals[id(shown)] = shown, place.value

        def real(result: Any) -> Any:
            if id(result) in originals:
                return originals[id(result)][1]
            return list(map(real, result)) if is_listing(result) else result

        return real(self._function(shown))

    def _takes_names(self, value: Any) -> bool:
        if self._classes is not None:
            return type(value) in self._classes
        is_entered = has_parts(value) or type(value) in self._records
        return is_entered and not isinstance(value, (Mapping, list, tuple))
