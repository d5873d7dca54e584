import collections
import dataclasses
import enum
import functools
import json
import math
import operator
import pathlib
import re
import struct
import sys
import types
import typing

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import leafwise as lw
from leafwise._core.statics._static import freeze
from leafwise._encoding import dumps, loads
from tests.support import Lazy, P, S

built = []


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(typing.NamedTuple):
    x: object
    y: object


@lw.frozen_static(cache_hash=True)
class Options:
    order: object
    _tag: object = None

    def __attrs_post_init__(self):
        built.append(self)

    class Kind(enum.StrEnum):
        FAST = "fast"


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


@attrs.frozen(eq=False)
class Handle:
    number: int


def payload_nan():
    return struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0]


def document(node):
    return json.dumps({"leafwise": 1, "value": node})


def comes_back(value):
    loaded = loads(dumps(value, "S.s"))
    return type(loaded) is type(value) and freeze(loaded) == freeze(value)


PINNED = [
    (None, "null"),
    (True, "true"),
    (-7, "-7"),
    ("é", r'"\u00e9"'),
    ("\ud83d\ude00", '["str","7aC97biA"]'),
    (-(2**64), '["int","-0x10000000000000000"]'),
    (-0.0, '["float","8000000000000000"]'),
    (1 + 2j, '["complex","3ff0000000000000","4000000000000000"]'),
    (b"ab", '["bytes","YWI="]'),
    (bytearray(b"ab"), '["bytearray","YWI="]'),
    (..., '["ellipsis"]'),
    ((1, [2]), '["tuple",1,["list",2]]'),
    ({"b", "a"}, '["set","a","b"]'),
    (frozenset({1}), '["frozenset",1]'),
    (slice(1, None), '["slice",1,null,null]'),
    (range(3), '["range",0,3,1]'),
    ({"b": 1, (0,): 2}, '["dict",["b",1],[["tuple",0],2]]'),
    (collections.OrderedDict(a=1), '["ordereddict",["a",1]]'),
    (collections.defaultdict(int, a=1), '["defaultdict",["name","builtins:int"],["a",1]]'),
    (np.dtype("float32"), '["dtype","<f4"]'),
    (np.dtype(jnp.bfloat16), '["dtype","bfloat16"]'),
    (np.array([[1, 2]], np.int16), '["array","<i2",[1,2],"AQACAA=="]'),
    (np.int8(3), '["scalar","|i1","Aw=="]'),
    (jnp.float32, '["name","jax.numpy:float32"]'),
    (jax.nn.relu, '["name","jax.nn:relu"]'),
    (jax.lax.Precision.HIGHEST, '["enum","jax.lax:Precision","HIGHEST"]'),
    (re.I | re.M, '["flag","re:RegexFlag",10]'),
    (Point(1, 2), '["namedtuple","tests.test_encoding:Point",{"x":1,"y":2}]'),
    (Box(1), '["record","tests.test_encoding:Box",{"content":1}]'),
]


@pytest.mark.parametrize(("value", "node"), PINNED, ids=[node for _, node in PINNED])
def test_the_format_of_version_1_is_pinned(value, node):
    text = f'{{"leafwise":1,"value":{node}}}'
    assert dumps(value, "S.s") == text
    assert freeze(loads(text)) == freeze(value)


@pytest.mark.parametrize(
    "value",
    [
        payload_nan(),
        [10**5000],
        [1, 1.0, True, "1", ("float", "x")],
        {1: "a", None: "b", 2.5: "c", P.A: "d"},
        np.arange(6.0).reshape(2, 3).T,
        np.zeros((0, 3), ">f4"),
        np.array(1.5, jnp.bfloat16),
        np.array([1, 2], jnp.int4),
        np.array(["ab", "c"]),
        [np.float64(1), np.True_, np.str_(""), np.str_("a"), np.datetime64("2020-01-01")],
        np.array(1.5, jnp.bfloat16)[()],
        [np.float32, jnp.bfloat16, jnp.bool_, float, Options, Options.Kind],
        [jnp.tanh, jnp.add, jax.nn.gelu, np.sin, math.sin, operator.add, abs, payload_nan],
        [P.B, Lazy.B, Options.Kind.FAST, Access.READ, Access(0), ~Access(0)],
        Options(Box(Point(2.0, ())), "private"),
        S(1, "a pytree without arrays"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_come_back_with_exact_types(value):
    assert comes_back(value)


SCALARS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary()
)


@given(
    st.recursive(
        SCALARS | st.complex_numbers() | st.frozensets(st.integers() | st.text()),
        lambda inner: (
            st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(SCALARS, inner)
        ),
        max_leaves=10,
    )
)
def test_any_plain_value_comes_back(value):
    assert comes_back(value)


def test_a_record_is_rebuilt_without_its_initializer():
    original = Options(2)
    text = dumps(original, "S.s")
    built.clear()
    assert hash(loads(text)) == hash(original)
    assert not built


def local_member():
    return enum.Enum("Local", "A").A


def with_extra():
    box = Box(1)
    object.__setattr__(box, "note", 2)
    return box


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (object, r"S\.s .*type object\. Use numbers"),
        (lambda: {"k": [0, pathlib.PurePath()]}, r"S\.s\['k'\]\[1\] .*Path"),
        (lambda: Options(lambda: 0), r"S\.s\.order .*<lambda>.*top level"),
        (lambda: functools.partial(abs), r"S\.s .*type partial"),
        (lambda: "text".upper, r"S\.s .*builtin_function_or_method"),
        (local_member, r"S\.s .*class Local.*top level"),
        (lambda: jnp.ones(2), r"S\.s .*f32\[2\].*array\(\)"),
        (lambda: P(np.array([0, 1])), r"S\.s .*no member"),
        (lambda: np.array([None]), r"S\.s .*dtype object"),
        (lambda: np.zeros(1, "i4,f4"), r"S\.s .*dtype"),
        (lambda: np.ma.array([1]), r"S\.s .*MaskedArray"),
        (lambda: collections.Counter("a"), r"S\.s .*Counter"),
        (lambda: Handle(1), r"S\.s .*identity.*eq=False"),
        (with_extra, r"S\.s\.note .*no field"),
        (cycle, r"^S\.s can't .*cycle"),
    ],
)
def test_what_would_not_come_back_is_refused_by_name(make, message):
    with pytest.raises(TypeError, match=message):
        dumps(make(), "S.s")


def test_a_newer_version_asks_for_an_upgrade():
    with pytest.raises(ValueError, match=r"version 2.*Upgrade leafwise"):
        loads('{"leafwise":2,"other":[]}')


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "[" * 100_000,
        '{"leafwise":1}',
        '{"leafwise":true,"value":1}',
        *map(
            document,
            [
                1.5,
                [],
                ["unknown"],
                ["float", "00"],
                ["bytes", "?"],
                ["dict", "ab"],
                ["set", ["list"]],
                ["dtype", "O"],
                ["array", "<f4", [2], "AAAAAA=="],
            ],
        ),
    ],
    ids=lambda text: text[:50],
)
def test_malformed_text_is_refused(text):
    with pytest.raises(ValueError, match="malformed"):
        loads(text)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (["enum", "tests.support:P", "Z"], "no member Z"),
        (["record", "tests.test_encoding:Box", {"old": 1}], r"\['content'\] here"),
        (["record", "collections:Counter", {}], "no frozen record"),
        (["record", "tests.test_encoding:Point", {"x": 1, "y": 2}], "no frozen record"),
        (["flag", "builtins:print", 1], "no subclass of Flag"),
        (["namedtuple", "builtins:list", {}], "no subclass of tuple"),
        (["name", "math:pi"], "no class or function"),
    ],
)
def test_a_name_must_stand_for_the_same_kind_of_thing(node, message):
    with pytest.raises(ValueError, match=message):
        loads(document(node))


def test_loading_imports_nothing(monkeypatch):
    with pytest.raises(ValueError, match="import this first"):
        loads(document(["name", "this:s"]))
    assert "this" not in sys.modules

    lazy, asked = types.ModuleType("lazy"), []
    lazy.__getattr__ = asked.append
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    with pytest.raises(ValueError, match="lazy:thing"):
        loads(document(["name", "lazy:thing"]))
    assert not asked


@pytest.mark.parametrize(
    ("module", "name"), [("numpy", "sin"), ("numpy", "abs"), ("scipy.special", "erf")]
)
def test_a_ufunc_that_names_no_module(module, name):
    ufunc = getattr(pytest.importorskip(module), name)
    assert loads(dumps(ufunc, "S.s")) is ufunc
