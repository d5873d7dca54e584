"""Specialized flatten and unflatten callbacks, generated per class."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from leafwise._classes import Emitter
from leafwise._core.fields import check_buildable, listed_layout
from leafwise._core.leaves import is_data

__all__ = ["PyTreeFunctions", "codegen_pytree_functions"]


class PyTreeFunctions(NamedTuple):
    """The callbacks that `jax.tree_util.register_pytree_node` takes, in its order."""

    flatten: Callable[[Any], tuple[Any, Any]]
    unflatten: Callable[[Any, Any], Any]
    flatten_with_keys: Callable[[Any], tuple[Any, Any]]


def codegen_pytree_functions(
    cls: type,
    data_fields: Iterable[str] = (),
    meta_fields: Iterable[str] = (),
    auto_fields: Iterable[str] = (),
    *,
    filter_spec: Callable[[Any], bool] = is_data,
    bypass_setattr: bool | None = None,
) -> PyTreeFunctions:
    """Generate the callbacks for `cls`, without registering them.

    ```python
    import inspect
    from leafwise import tree

    class Point:
        __slots__ = ("x", "unit")

    functions = tree.codegen_pytree_functions(Point, ["x"], ["unit"])
    assert "obj.x" in inspect.getsource(functions.flatten)
    ```

    The arguments are those of [`register_generic`][leafwise.tree.register_generic].
    """
    layout = listed_layout(
        cls, data_fields, meta_fields, auto_fields, filter_spec, bypass_setattr
    )
    check_buildable(layout)
    emitter = Emitter(layout)
    namespace = emitter.run()
    return PyTreeFunctions(*(namespace[name] for name in PyTreeFunctions._fields))
