"""The description of a tree that is stored beside its arrays."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leafwise._core.leaves import is_enum, is_jax_array, why_unreadable
from leafwise._encoding import UnknownNameError
from leafwise._text import brief
from leafwise.checkpoint._outline import NUMBERS, Outline, abstractly, batch_rank
from leafwise.checkpoint._statics import StaticReader, StaticWriter, full_name

VERSION = 1
_ADDRESS = re.compile(r" at 0x\w+")  # Equal trees give equal files, in every process.
HOSTED = ("numpy", "scalar")
ARRAYS = ("jax", "weak", "key", *HOSTED)
"""The kinds of entries whose values are among the file's arrays."""
LEAVES = (*ARRAYS, "python")
NARROWED = "int64", "int32"
"""torch counts in the first, which JAX lacks without x64, so it may load as the second."""


class Entry(NamedTuple):
    """What is at one name. Equal entries are stored once."""

    kind: str
    dtype: str = ""
    """For a key, the name of its generator."""
    shape: tuple[int, ...] = ()
    """For a node, the number of its parts."""
    cls: str = ""
    """The class of a node or an enum."""
    text: str = "null"
    """JSON: a static value, a Python number, or the steps and roles of a node's parts."""
    members: tuple[tuple[str, int], ...] = ()
    homes: tuple[tuple[str, str], ...] = ()
    shown: str = ""
    packed: int = -1
    """If the value was inside a `Packed`, the number of that one's batch axes."""

    def value(self, allow: Collection[Any] = ()) -> Any:
        """Decode `text`."""
        return StaticReader(dict(self.homes), allow).read(json.loads(self.text))

    def subclass(self, base: type, allow: Collection[Any]) -> Any:
        """Look up `cls`."""
        return StaticReader(dict(self.homes), allow).subclass(self.cls, base)

    def __str__(self) -> str:
        if self.kind not in LEAVES:
            return self.shown or f"a {self.cls}"
        dtype = self.cls or (f"key<{self.dtype}>" if self.kind == "key" else self.dtype)
        if self.kind == "python" and not self.cls:
            return f"the number {self.shown}"
        return f"{dtype}[{','.join(map(str, self.shape))}]"


class Source(NamedTuple):
    """A checkpoint that is open, or a dict of arrays."""

    title: str
    entries: dict[str, Entry]
    read: Callable[[dict[str, Any]], dict[str, Any]]
    """Gives the named arrays. It may use the sharding that comes with each name."""
    is_described: bool
    """False if another program wrote it, so that only shapes and dtypes are known."""


def fits_jax(entry: Entry) -> bool:
    """Tell whether a JAX array can have this entry's dtype in the present mode."""
    if entry.kind == "key":
        return True
    dtype = np.dtype(entry.dtype)
    is_number = dtype.isnative and (dtype.kind == "b" or jnp.issubdtype(dtype, jnp.number))
    return is_number and jax.dtypes.canonicalize_dtype(dtype) == dtype


def bare_entry(dtype: Any, shape: Sequence[int]) -> Entry:
    """Describe an array of a file that another program wrote."""
    entry = Entry("jax", str(np.dtype(dtype)), tuple(shape))
    return entry if fits_jax(entry) else entry._replace(kind="numpy")


def leaf_entry(leaf: Any, name: str) -> Entry:
    """Describe an array, its abstract stand-in, or a Python number."""
    if type(leaf) in NUMBERS:
        text = json.dumps(StaticWriter(full_name).write(leaf, name))
        return Entry("python", str(np.dtype(type(leaf))), text=text, shown=brief(leaf))
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return Entry("key", str(abstractly(jax.random.key_impl, leaf)), leaf.shape)
    if isinstance(leaf, (np.ndarray, np.generic)):
        dtype = np.asarray(leaf).dtype  # An empty string gets a width here.
        if dtype.hasobject or dtype.names is not None:
            raise TypeError(
                f"{name} has the dtype {dtype}, which no checkpoint holds. Use a list, or "
                "one array for each column."
            )
        kind = "numpy" if isinstance(leaf, np.ndarray) else "scalar"
        return Entry(kind, str(dtype), leaf.shape)
    return Entry("weak" if leaf.weak_type else "jax", str(leaf.dtype), leaf.shape)


def described(outline: Outline, names: Collection[str]) -> dict[str, Entry]:
    """Describe the places of a tree that have these names."""
    locate = functools.cache(full_name)
    by_type: dict[Any, Entry] = {}
    entries = {}
    for name in names:
        value = outline.values[name]
        if is_jax_array(value) and name in outline.leaves:
            # A large model has few distinct types, and a dtype is slow to spell.
            entry = by_type.get(value.aval)
            if entry is None:
                entry = by_type[value.aval] = leaf_entry(value, name)
        else:
            entry = _entry(outline, name, StaticWriter(locate))
        if name in outline.packs:
            entry = entry._replace(packed=batch_rank(outline.packs[name]))
        entries[name] = entry
    return entries


def _entry(outline: Outline, name: str, writer: StaticWriter) -> Entry:
    value, where = outline.values[name], name or "The tree"
    if name in outline.nodes:
        roles = outline.nodes[name]
        others = {step: role for step, role in roles.items() if role is not True}
        text = json.dumps(writer.write((tuple(roles), others), f"The keys of {where}"))
        entry = Entry("node", "", (len(roles),), writer.name(type(value), where), text)
    elif name not in outline.leaves:
        text = json.dumps(writer.write(value, where))
        entry = Entry("static", text=text, shown=_ADDRESS.sub("", brief(value, 200)))
    elif is_enum(value):
        members = tuple((member.name, member.value) for member in type(value))
        cls = writer.name(type(value), where)
        entry = leaf_entry(value.value, where)._replace(cls=cls, members=members)
    else:
        return leaf_entry(value, where)
    return entry._replace(homes=tuple(writer.homes.items()))


def contents(tree: Any) -> tuple[str, dict[str, Any]]:
    """Give the description of a tree as text, and the arrays that go with it."""
    outline = Outline(tree)
    entries = described(outline, outline.values)
    distinct: dict[Entry, int] = {}
    places = {name: distinct.setdefault(e, len(distinct)) for name, e in entries.items()}
    document = {"version": VERSION, "entries": list(distinct), "places": places}
    leaves = outline.leaves
    arrays = {n: stored(leaves[n], e, n) for n, e in entries.items() if e.kind in ARRAYS}
    return json.dumps(document, separators=(",", ":")), arrays


def stored(leaf: Any, entry: Entry, name: str) -> Any:
    """Give the array that stands for a leaf: a key's data, or an enum's values."""
    if entry.cls:
        leaf = leaf.value
    if (reason := why_unreadable(leaf)) not in (None, "distributed"):
        raise ValueError(
            f"{name or 'The tree'} is {reason}, so it has no values to save. Save the result "
            "of a jitted function, outside it, and before it is donated."
        )
    return jax.random.key_data(leaf) if entry.kind == "key" else leaf


def loads(text: str) -> dict[str, Entry]:
    """Read the description that `contents` gave."""
    document = json.loads(text)
    if document["version"] != VERSION:
        raise UnknownNameError(
            f"It has format version {document['version']!r:.20}, and this leafwise reads "
            f"version {VERSION}. Upgrade leafwise."
        )
    distinct = dict(enumerate(Entry(*map(_tuples, row)) for row in document["entries"]))
    for entry in distinct.values():
        is_typed = list(map(type, entry)) == list(map(type, Entry("")))
        if not (is_typed and entry.kind in (*LEAVES, "node", "static")):
            raise ValueError(f"{entry!r:.200} is no entry")
        if entry.kind in LEAVES and entry.kind != "key" and np.dtype(entry.dtype).hasobject:
            raise ValueError(f"{entry.dtype} is no dtype of plain data")
    return {name: distinct[index] for name, index in document["places"].items()}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if type(value) is list else value


@contextlib.contextmanager
def reading(source: str) -> Iterator[None]:
    """Name the file in any error that its contents cause."""
    try:
        yield
    except UnknownNameError as error:
        raise ValueError(f"Can't load {source}. {error}") from None
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # safetensors, Orbax and TensorStore each have their own.
        raise ValueError(
            f"Can't load {source}. It is cut short, damaged, or no checkpoint "
            f"({type(error).__name__}: {error!s:.300}). Restore it from a copy. For another "
            "format, such as that of torch.save, read its arrays and pass them to from_dict."
        ) from error
