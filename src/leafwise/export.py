"""Make leafwise classes serializable by `jax.export`. Needs the extra `export`.

Static values are stored as the ASCII JSON text `{"leafwise":1,"value":V}`, where `1` is the
version. A newer version is refused with the advice to upgrade. The torch bridge and checkpoints
use the same `V`:

| Value | `V` |
| --- | --- |
| `None`, `bool`, `str`, an `int` below 2⁵³ in size | Itself |
| A larger `int` | `["int","-0x10000000000000000"]` |
| A `str` with surrogates | `["str",DATA]`, of its UTF-8 |
| `float`, `complex` | `["float",BITS]`, `["complex",BITS,BITS]` |
| `bytes`, `bytearray` | `["bytes",DATA]`, `["bytearray",DATA]` |
| `...` | `["ellipsis"]` |
| `tuple`, `list`, `set`, `frozenset` | `["tuple",V,...]` and so on; sets are sorted by text |
| `slice`, `range` | `["slice",V,V,V]`, `["range",V,V,V]`: start, stop and step |
| `dict`, `OrderedDict` | `["dict",[V,V],...]`, `["ordereddict",[V,V],...]`: items in order |
| `defaultdict` | `["defaultdict",V,[V,V],...]`, with the factory first |
| A NumPy dtype or scalar | `["dtype",DTYPE]`, `["scalar",DTYPE,DATA]` |
| A NumPy array | `["array",DTYPE,[2,3],DATA]`, in C order |
| A class or a module-level function, such as `jax.nn.relu` | `["name",NAME]` |
| An enum member, a combination of flags | `["enum",NAME,"MEMBER"]`, `["flag",NAME,V]` |
| A named tuple | `["namedtuple",NAME,{"field":V,...}]` |
| An attrs class or dataclass, frozen or a leafwise pytree | `["record",NAME,{"field":V,...}]` |

- `BITS` is the 16 hex digits of a big-endian double, and `DATA` is base64.
- `DTYPE` is NumPy's `dtype.str`, such as `"<f4"`, or the name of one like `"bfloat16"`.
- `NAME` is the registered name, or `"module:qualified.name"` through a public module if one
  re-exports it: `"jax.nn:relu"`. The program keeps the code that was traced, even if a function
  of that name has changed since.

Subclasses of containers and arrays, object and structured dtypes, records with `eq=False`, and
values nested over 100 levels are refused. JAX refuses a dict of children whose keys are not
strings.

Loading imports nothing, and calls no function or `__init__` that the text names. It looks
names up in the modules that are already imported, so import those first.

Each node of a tree stores one such value:

| Node | Value |
| --- | --- |
| A class | `{"children": [field, ...], "static": {field: value}}` |
| An `Enum` | `{member: integer}` |
| A named tuple | `[field, ...]` |
| A container with static items | `{"children": [position, ...], "container": value}` |
| A `Partial` | Its function, or `None` if that is a child |

Such a container has the name `leafwise.tree:Mixed`, and holds `None` for each child.
"""

import enum
import functools
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, overload

import jax.export
import jax.tree_util as jtu

from leafwise import _encoding
from leafwise._classes import CallableProxy
from leafwise._core.fields import CHILD, FieldType, Layout, Mixed, layout_of, stored_key
from leafwise._core.leaves import open_node
from leafwise._core.statics import freeze, thaw
from leafwise._core.support import needs_extra
from leafwise.tree import AuxData, Enum, Packed, Partial, PyTreeProxy, Structure

with needs_extra("export", "leafwise.export"):
    import flatbuffers  # noqa: F401  JAX imports it only once a program is serialized.

__all__ = ["register"]

ClassT = TypeVar("ClassT", bound=type)

_REPAIRS: dict[type, str] = {
    AuxData: "Close over it, and pass only the leaves.",
    CallableProxy: "Wrap the value inside the exported function.",
    Packed: "Pass the tree itself, and pack it inside the exported function.",
    PyTreeProxy: "Wrap the value inside the exported function.",
    Structure: "Close over it, and pass only the vector.",
}

_lock = threading.Lock()
_serializable: set[type] = set()


@overload
def register(cls: ClassT, *, name: str | None = None) -> ClassT: ...
@overload
def register(*, name: str | None = None) -> Callable[[ClassT], ClassT]: ...
def register(cls: type | None = None, *, name: str | None = None) -> Any:
    """Make a class or an enum serializable by `jax.export`. Returns the class.

    ```python
    import jax
    import jax.numpy as jnp
    import leafwise as lw
    import leafwise.export

    @lw.export.register
    @lw.frozen
    class Spring:
        length: jax.Array
        unit: str = lw.static(default="m")

    stretch = jax.jit(lambda spring: lw.replace(spring, length=2 * spring.length))
    stored = jax.export.export(stretch)(Spring(jnp.ones(2))).serialize()
    loaded = jax.export.deserialize(stored)
    assert loaded.call(Spring(jnp.ones(2))) == Spring(jnp.full(2, 2.0))
    ```

    Register each class among the arguments and results, nested ones and subclasses too,
    both where you save and where you load. Registering a class again does nothing.

    Args:
        cls: A class that leafwise made a pytree, an enum, a named tuple, or a frozen
            record that serves as a static value.
        name: The name to store, in place of `"module:Class"`. Give one to a class that
            may move, or that is defined in `__main__`.
    """
    if cls is None:
        return functools.partial(register, name=name)
    if not isinstance(cls, type):
        raise TypeError(f"Expected a class, got {cls!r}. Give a name as name=.")
    if name is not None and not (type(name) is str and name):
        raise TypeError(f"{cls.__name__}'s name must be a non-empty str, not {name!r}.")
    if cls in _REPAIRS:
        _refuse(cls)
    with _lock:
        name = _free_name(cls, name)
        if cls not in _serializable:
            _register(cls, name)
        _encoding.declare(cls, name)
    return cls


def _free_name(cls: type, name: str | None) -> str:
    if known := _encoding.declared_name(cls):
        if name not in (None, known):
            raise ValueError(
                f"{cls.__name__} is already registered as {known!r}, so it can't be "
                f"{name!r} too. Give the name where it is first registered."
            )
        return known
    name = name or _default_name(cls)
    if other := _encoding.declared_class(name):
        raise ValueError(
            f"{cls.__name__} can't be registered as {name!r}: that names another class, "
            f"{_default_name(other)}, and JAX can't release a name. Pass another name=, "
            "or restart Python if you have redefined the class."
        )
    return name


def _default_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _register(cls: type, name: str) -> None:
    if layout := layout_of(cls):
        _add(cls, name, lambda aux: _save(layout, aux), lambda data: _load(layout, data))
    elif issubclass(cls, Enum) and jtu.is_tree_node(cls):
        # The program holds the members' values as constants.
        _add_fixed(cls, name, "members", {member.name: member.value for member in cls})
    elif issubclass(cls, tuple) and (fields := _encoding.field_names(cls)) is not None:
        _add_fixed(cls, name, "fields", fields, lambda _, items: tuple.__new__(cls, items))
    elif jtu.is_tree_node(cls):
        raise TypeError(
            f"{cls.__name__} was not made a pytree by leafwise, so its metadata is unknown. "
            "Use jax.export.register_pytree_node_serialization."
        )
    elif not issubclass(cls, enum.Enum) and _encoding.record_fields(cls) is None:
        raise TypeError(
            f"{cls.__name__} is not a pytree. Put @register above @leafwise.define, or call "
            "it after register_generic."
        )


def _add(cls: type, name: str, save: Any, load: Any, from_children: Any = None) -> None:
    """Tell JAX of `cls`. `save` turns its aux data into a static value, and `load` back."""
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=name,
        serialize_auxdata=lambda aux: _encoding.dumps(save(aux), cls.__name__).encode(),
        deserialize_auxdata=lambda raw: load(_encoding.loads(raw.decode(errors="replace"))),
        from_children=from_children,
    )
    _serializable.add(cls)


def _add_fixed(cls: type, name: str, what: str, own: Any, build: Any = None) -> None:
    """Add a class without aux data. It stores `own`, only to check that at loading."""
    _add(cls, name, lambda _: own, lambda found: _check_same(cls, what, found, own), build)


def _encodable(value: Any, where: str) -> Any:
    """Give `value`, unless it is refused: here, where its field is still known."""
    _encoding.dumps(value, where)
    return value


def _with_entries(layout: Layout) -> list[str]:
    return [field.name for field in layout.fields if field.type is not FieldType.DATA]


def _save(layout: Layout, aux: tuple[Any, ...]) -> dict[str, Any]:
    statics = {
        name: _encodable(thaw(entry), f"{layout.cls.__name__}.{name}")
        for name, entry in zip(_with_entries(layout), aux, strict=True)
        if entry is not CHILD
    }
    children = [field.name for field in layout.fields if field.name not in statics]
    return {"children": children, "static": statics}


def _load(layout: Layout, stored: dict[str, Any]) -> tuple[Any, ...]:
    # JAX matches children by position, so reordered fields would swap their values.
    statics = stored["static"]
    entries, always = _with_entries(layout), layout.names(FieldType.META)
    own = [name for name in entries if name in always or name in statics]
    children = [field.name for field in layout.fields if field.name not in own]
    _check_same(layout.cls, "children", stored["children"], children)
    _check_same(layout.cls, "static fields", sorted(statics), sorted(own))
    return tuple(freeze(statics[name]) if name in statics else CHILD for name in entries)


def _check_same(cls: type, what: str, stored: Any, own: Any) -> None:
    if stored != own:
        raise ValueError(
            f"{cls.__name__} was exported with the {what} {stored}, but has {own} here. "
            "Load the program with the definition that wrote it, or export it again."
        )


def _save_mixed(aux: tuple[Any, ...]) -> dict[str, Any]:
    treedef, entries, _ = aux
    container = treedef.unflatten([None if e is CHILD else thaw(e) for e in entries])
    return {
        "children": [n for n, entry in enumerate(entries) if entry is CHILD],
        "container": _encodable(container, getattr(entries, "where", "A container")),
    }


def _load_mixed(stored: dict[str, Any]) -> tuple[Any, ...]:
    keys, items, treedef = open_node(stored["container"])
    children = stored["children"]
    entries = tuple(CHILD if n in children else freeze(x) for n, x in enumerate(items))
    return treedef, entries, tuple(stored_key(keys[n]) for n in children)


def _save_partial(aux: Any) -> Any:
    return None if aux is CHILD else _encodable(thaw(aux), "A partial's function")


def _load_partial(function: Any) -> Any:
    return CHILD if function is None else freeze(function)


def _refuse(cls: type, _: object = None) -> NoReturn:
    raise TypeError(f"A {cls.__name__} can't be serialized by jax.export. {_REPAIRS[cls]}")


def _register_own_classes() -> None:
    _add(Mixed, _default_name(Mixed), _save_mixed, _load_mixed)
    _add(Partial, _default_name(Partial), _save_partial, _load_partial)
    for cls in _REPAIRS:
        # JAX's own error would advise registering them.
        refuse = functools.partial(_refuse, cls)
        _add(cls, _default_name(cls), refuse, refuse)


_register_own_classes()
