"""Read and refill lists, tuples and dicts, in Python that Dynamo can trace."""

import collections
from typing import Any

from leafwise.torch._torch_internals import GetAttrKey, MappingKey, SequenceKey


def places(container: Any) -> list[Any]:
    """List the indices or keys in JAX's order, which the roles of an auto field follow."""
    if not isinstance(container, dict):
        return list(range(len(container)))
    if isinstance(container, collections.OrderedDict):
        return list(container)
    try:
        return sorted(container)
    except TypeError:
        return list(container)


def key_of(container: Any, place: Any) -> Any:
    """Give torch's path entry for an item."""
    if hasattr(container, "_fields"):
        return GetAttrKey(container._fields[place])
    return MappingKey(place) if isinstance(container, dict) else SequenceKey(place)


def refilled(container: Any, items: dict[Any, Any]) -> Any:
    """Give a copy of `container` with `items` in their places."""
    cls: Any = type(container)
    if isinstance(container, dict):
        pairs = {key: items.get(key, item) for key, item in container.items()}
        if cls is collections.defaultdict:
            return cls(container.default_factory, pairs)  # type: ignore[attr-defined]
        return cls(pairs)
    values = [items.get(index, item) for index, item in enumerate(container)]
    return cls(values) if cls is list or cls is tuple else cls(*values)
