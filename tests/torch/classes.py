"""Classes that the torch tests share. The saved fixture names some of them."""

import collections
import dataclasses
import enum

import attrs
import torch
import torch.utils._pytree as pytree

import leafwise as lw


class Phase(lw.Enum):
    WARM = enum.auto()
    RUN = enum.auto()


@lw.frozen_static
class Config:
    gain: float = 2.0
    axes: tuple = (0, 1)


@lw.frozen
class Inner:
    w: object
    scale: object = lw.static(default=2)


@lw.define
class Outer:
    x: object
    inner: Inner
    extra: object = lw.auto(default=None)
    name: object = lw.static(default="outer")


@lw.frozen
class Machine:
    x: object
    phase: Phase


def positive(instance, attribute, value):
    if value <= 0:
        raise ValueError(f"{attribute.name} must be positive")


@lw.define
class Checked:
    x: object = lw.array(converter=torch.abs)
    size: int = lw.static(default=1, validator=positive)
    tags: list = lw.static(factory=list)
    extra: object = lw.auto(default="none")


@lw.frozen(slots=False)
class Unslotted:
    x: object
    size: int = lw.static(default=1, validator=attrs.validators.instance_of(int))


@lw.frozen
class Derived(Inner):
    def __init__(self, w):
        self.__attrs_init__(w, 3.5)


class Undecorated(Inner):
    pass


@lw.frozen
class Biased:
    x: object
    bias: object = lw.array(default=0.5)


@dataclasses.dataclass
class Record:
    x: object
    unit: str = dataclasses.field(default="m", metadata={"static": True})


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenRecord:
    x: object


@attrs.frozen
class Attrs:
    x: object = attrs.field(converter=torch.abs)


class Generic:
    def __init__(self, x, extra="relu"):
        self.x, self.extra = x, extra


lw.register_generic(Generic, ["x"], auto_fields=["extra"])


class Bag(dict):
    pass


class OrderedBag(collections.OrderedDict):
    pass


Pair = collections.namedtuple("Pair", "first second")

EVERY = (
    *(Phase, Config, Inner, Outer, Machine, Checked, Unslotted, Derived, Undecorated),
    *(Biased, Record, FrozenRecord, Attrs, Generic, Bag, OrderedBag),
)


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, value):
        return self.function(value)


def outer(rows=3, extra=None, scale=2, name="outer"):
    x = torch.arange(2.0 * rows).reshape(rows, 2)
    return Outer(x, Inner(x + 1, scale), extra, name)


def step(o):
    return Outer(o.x * o.inner.scale, Inner(o.inner.w + 1, o.inner.scale), o.extra, o.name)


def assert_same(a, b):
    """Compare classes, statics with their types, and tensors with their dtypes."""
    (ours, our_spec), (theirs, their_spec) = map(pytree.tree_flatten, (a, b))
    assert our_spec == their_spec
    torch.testing.assert_close(ours, theirs)
