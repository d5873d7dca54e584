"""Write the source of one class's flatten and unflatten callbacks.

The treedef's aux data is a tuple with one entry per static or auto field: what
`freeze` gave, or `CHILD` for an auto field that is a child.
"""

import abc
import keyword
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, Generic

import attrs
import jax.tree_util as jtu

from leafwise._core.fields import (
    FieldType,
    Layout,
    attributes,
    build,
    descriptor_of,
    disposable_names,
    join,
    pins,
    refuse_unset,
    slot_names,
    split,
)
from leafwise._core.leaves import DATA_TYPES, is_data
from leafwise._core.statics import PLAIN, Static, freeze, recent, thaw
from leafwise._core.support import CACHED_HASH, caches_hash, compile_source, native_base


class Emitter:
    """Holds the source for a layout, and the globals that the source refers to.

    Another framework passes its own `make_key`, and may replace entries of `names`.
    Without `shortcuts`, the source leaves every decision to `freeze`, `thaw`, `split`,
    `join` and `assign`, and is plain enough for a bytecode tracer to follow.
    """

    def __init__(
        self,
        layout: Layout,
        make_key: Callable[[str], Any] = jtu.GetAttrKey,
        *,
        shortcuts: bool = True,
    ) -> None:
        self._layout = layout
        self._shortcuts = shortcuts
        self._fields = list(enumerate(layout.fields))
        self._children = [i for i, f in self._fields if f.type is not FieldType.META]
        self._entries = [i for i, f in self._fields if f.type is not FieldType.DATA]
        self._autos = [i for i, f in self._fields if f.type is FieldType.AUTO]
        self._inline_roles = shortcuts and layout.filter_spec is is_data
        self.names: dict[str, Any] = {
            "cls": layout.cls,
            "FIELDS": tuple(field.name for field in layout.fields),
            "PLAIN": PLAIN,
            "DATA_TYPES": DATA_TYPES,
            "Static": Static,
            "freeze": freeze,
            "thaw": thaw,
            "recent": recent.get,
            "pins": pins,
            "split": split,
            "join": join,
            "rule": layout.role_of,
            "refuse_unset": refuse_unset,
            "refuse_extras": _refuse_extras,
            "assign": setattr if layout.bypass_setattr is False else object.__setattr__,
            **{f"key{i}": make_key(field.name) for i, field in self._fields},
        }
        functions = [
            _function("flatten(obj)", self._flatten(keyed=False)),
            _function("unflatten(aux, children)", self._unflatten()),
            _function("flatten_with_keys(obj)", self._flatten(keyed=True)),
        ]
        self.source = "\n\n".join(functions)

    def run(self, namespace: dict[str, Any] | None = None) -> dict[str, Any]:
        """Define the three functions in `namespace`, or in a new one."""
        cls = self._layout.cls
        namespace = {} if namespace is None else namespace
        namespace.update(self.names, __name__=__name__)
        label = f"{cls.__module__}.{cls.__qualname__}"
        exec(compile_source(self.source, label), namespace)  # noqa: S102
        return namespace

    def _name(self, index: int) -> str:
        """Give a field's name as a string literal."""
        return str.__repr__(self._layout.fields[index].name)

    def _where(self, index: int) -> str:
        return repr(f"{self._layout.cls.__name__}.{self._layout.fields[index].name}")

    def _attribute(self, index: int) -> str | None:
        """Give `obj.name`, if Python would read the name as itself."""
        name = self._layout.fields[index].name
        # Non-ASCII identifiers are normalized, and `__debug__` can't be assigned.
        safe = name.isascii() and name.isidentifier() and name != "__debug__"
        return f"obj.{name}" if safe and not keyword.iskeyword(name) else None

    def _read(self, index: int) -> str:
        return self._attribute(index) or f"getattr(obj, {self._name(index)})"

    def _flatten(self, *, keyed: bool) -> Iterator[str]:
        reads = {i: f"v{i}" if i in self._autos else self._read(i) for i in self._children}
        children = [f"(key{i}, {read})" if keyed else read for i, read in reads.items()]
        yield "try:"
        yield from (f"    v{i} = {self._read(i)}" for i in self._entries)
        listed = f"[{', '.join(children)}]" if self._autos else _tuple(children)
        yield f"    children = {listed}"
        yield "except AttributeError as error:"
        yield "    refuse_unset(obj, FIELDS, error)"
        yield from self._check_extras()
        # Backwards, so that removing a child leaves the earlier positions valid.
        for i in reversed(self._entries):
            yield from self._split_auto(i, keyed) if i in self._autos else self._freeze(i)
        yield f"return children, {_tuple([f'v{i}' for i in self._entries])}"

    def _check_extras(self) -> Iterator[str]:
        cls, fields = self._layout.cls, self.names["FIELDS"]
        slots = [name for name in slot_names(cls) if name not in fields]
        suspects = [f"hasattr(obj, {name!r})" for name in slots]
        if cls.__dictoffset__:
            self.names["KNOWN"] = disposable_names(cls).union(fields)
            suspects.append("not KNOWN.issuperset(obj.__dict__)")
        if suspects:
            yield f"if {' or '.join(suspects)}:"
            yield "    refuse_extras(obj, FIELDS, assign)"

    def _freeze(self, i: int) -> Iterator[str]:
        if not self._shortcuts:
            yield f"v{i} = freeze(v{i}, {self._where(i)})"
            return
        yield f"if v{i}.__class__ is not str and v{i}.__class__ not in PLAIN:"
        # Instances mostly share a field's value, as they do its default.
        self.names[f"last{i}"] = [freeze(())]
        yield f"    known = last{i}[0]"
        yield f"    if known.value is v{i}:"
        yield f"        v{i} = known"
        yield f"    elif known := recent(id(v{i})):"
        yield f"        v{i} = last{i}[0] = known"
        yield "    else:"
        yield f"        v{i} = freeze(v{i}, {self._where(i)})"

    def _split_auto(self, i: int, keyed: bool) -> Iterator[str]:
        position = self._children.index(i)
        general = [
            f"v{i}, child = split(obj, {self._name(i)}, v{i}, rule, {self._where(i)})",
            f"if v{i} is ...:",
            f"    children[{position}] = {f'key{i}, child' if keyed else 'child'}",
            "else:",
            f"    del children[{position}]",
        ]
        if not self._inline_roles:
            yield from general
            return
        unpinned = "not (pins and id(obj) in pins)"
        yield f"if type(v{i}) in DATA_TYPES:"
        yield f"    v{i} = ..."
        yield f"elif type(v{i}) in PLAIN and {unpinned}:"
        yield f"    del children[{position}]"
        yield f"elif (known := recent(id(v{i}))) and known.inert and {unpinned}:"
        yield f"    v{i} = known"
        yield f"    del children[{position}]"
        yield "else:"
        yield from (f"    {line}" for line in general)

    def _unflatten(self) -> Iterator[str]:
        cls = self._layout.cls
        hooked = cls.__setattr__ is not object.__setattr__  # type: ignore[comparison-overlap]
        bypass = hooked and self._layout.bypass_setattr is not False
        direct = bypass and self._shortcuts
        twin = _unfrozen_twin(cls, self.names["FIELDS"]) if direct else None
        self.names.update(Twin=twin, new=native_base(cls).__new__)
        yield "obj = Twin()" if twin else "obj = new(cls)"
        if self._entries:
            yield f"{_tuple([f'v{i}' for i in self._entries])} = aux"
        if self._autos:
            yield "children = [*children]"
        for i in self._entries:
            yield from self._join_auto(i) if i in self._autos else self._thaw(i)
        targets = {
            i: self._attribute(i) if twin or not bypass else None for i, _ in self._fields
        }
        if self._children:
            yield f"{_tuple([targets[i] or f'v{i}' for i in self._children])} = children"
        for i, target in targets.items():
            if target is None:
                yield self._store(i, direct=direct and not twin)
            elif i not in self._children:
                yield f"{target} = v{i}"
        if caches_hash(cls):
            yield f"object.__setattr__(obj, {CACHED_HASH!r}, None)"
        if issubclass(cls, BaseException) and attrs.has(cls):
            arguments = [i for i, f in enumerate(attrs.fields(cls)) if f.init]
            yield f"BaseException.__init__(obj, {', '.join(map(self._read, arguments))})"
        if twin:
            yield "obj.__class__ = cls"
        yield "return obj"

    def _store(self, i: int, *, direct: bool) -> str:
        if not direct:
            return f"assign(obj, {self._name(i)}, v{i})"
        descriptor = descriptor_of(self._layout.cls, self._layout.fields[i].name)
        if descriptor is None:
            return f"obj.__dict__[{self._name(i)}] = v{i}"
        self.names[f"set{i}"] = descriptor.__set__
        return f"set{i}(obj, v{i})"

    def _thaw(self, i: int) -> Iterator[str]:
        if not self._shortcuts:
            yield f"v{i} = thaw(v{i})"
            return
        yield f"if v{i}.__class__ is Static:"
        yield f"    v{i} = v{i}.value if v{i}.shared else v{i}.thaw()"

    def _join_auto(self, i: int) -> Iterator[str]:
        position = self._children.index(i)
        child = f"children[{position}]"
        rejoin = f"{child} = join(obj, {self._name(i)}, v{i}, {child}, rule)"
        yield f"if v{i} is not ...:"
        if self._inline_roles:
            yield from (f"    {line}" for line in self._thaw(i))
            yield f"    children.insert({position}, v{i})"
            yield f"elif type({child}) not in DATA_TYPES:"
            yield f"    {rejoin}"
        else:
            yield f"    children.insert({position}, None)"
            yield rejoin


def _tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


def _function(signature: str, body: Iterator[str]) -> str:
    return "".join([f"def {signature}:\n", *(f"    {line}\n" for line in body)])


def _unfrozen_twin(cls: type, fields: Collection[str]) -> type | None:
    """Make a class with the slots of `cls` and none of its behaviour.

    Filling a twin and then setting its `__class__` is the fastest way past a
    `__setattr__`. Python allows that only between classes with the same bases, so
    there is no twin where a user's base or metaclass would notice it. Python 3.11 also
    refuses it between classes with both slots and weak references.
    """
    if (
        "__slots__" not in vars(cls)
        or not set(fields) <= set(slot_names(cls))
        or type(cls) not in (type, abc.ABCMeta)
        or not {object, Generic, abc.ABC}.issuperset(cls.__bases__)
    ):
        return None
    bases = vars(cls).get("__orig_bases__", cls.__bases__)
    slots = {"__slots__": vars(cls)["__slots__"]}
    twin = types.new_class(cls.__name__, bases, exec_body=lambda body: body.update(slots))
    probe = twin()
    try:
        probe.__class__ = cls
    except TypeError:
        return None
    object.__setattr__(probe, "__class__", twin)
    return twin


def _refuse_extras(
    obj: Any, names: Collection[str], assign: Callable[[Any, str, Any], None]
) -> None:
    """Refuse `obj` if it has attributes that assigning its fields would not restore."""
    extras = attributes(obj).keys() - names
    if extras:
        # A property or a `__setattr__` may store a field under another name.
        rebuilt = build(type(obj), {})
        for name in names:
            assign(rebuilt, name, getattr(obj, name))
        extras -= attributes(rebuilt).keys()
    if extras:
        listed = ", ".join(f"{type(obj).__name__}.{name}" for name in sorted(extras))
        raise AttributeError(
            f"{listed} is not a field, so a round trip would drop it. Declare it with "
            "array(), static() or auto(), list it in register_generic, or make it a "
            "functools.cached_property."
        )
