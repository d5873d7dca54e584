"""Pickles of a class that has changed since."""

import copy
import functools
import pickle
import sys

import attrs
import jax
import numpy as np
import pytest

import leafwise as lw
from tests.support import COPIERS


@pytest.fixture(
    params=[(d, s) for d in ("define", "frozen") for s in (True, False)], ids=str
)
def version(request, monkeypatch):
    """Give a function that defines `Body` anew in this module."""
    decorator, slots = request.param

    def define(**body):
        cls = getattr(lw, decorator)(type("Body", (), body), slots=slots)
        cls.__module__ = __name__
        monkeypatch.setattr(sys.modules[__name__], "Body", cls, raising=False)
        return cls

    return define


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_lost_field_is_refused(version, protocol):
    stored = pickle.dumps(version(x=lw.field(), mass=lw.field())(1.0, 2.0), protocol)
    version(x=lw.field())
    with pytest.raises(ValueError, match=r"Body\.mass, which is no field.*Add the field"):
        pickle.loads(stored)


def test_a_gained_field_gets_what_the_constructor_gives(version):
    old = version(x=lw.auto())
    stored = pickle.dumps([old(2.0), old(2.0), jax.tree.map(lambda _: 0, old(np.ones(1)))])
    new = version(
        x=lw.auto(),
        unit=lw.static(default="m"),
        rate=lw.array(default=0.5),
        log=lw.field(factory=list),
        sizes=lw.static(default=[1], converter=tuple),
        twice=lw.field(default=attrs.Factory(lambda self: 2 * self.x, takes_self=True)),
    )
    first, second, axes = pickle.loads(stored)
    assert first == new(2.0)
    assert isinstance(first.rate, jax.Array)
    assert first.rate is not second.rate
    assert first.log is not second.log
    assert jax.tree.leaves(axes) == [0, 0.5, 0]


@pytest.mark.parametrize("init", [True, False])
def test_a_gained_field_without_a_default_is_refused(version, init):
    stored = pickle.dumps(version()())
    version(mass=lw.field(init=init))
    with pytest.raises(ValueError, match=r"Body\.mass has no default"):
        pickle.loads(stored)


@lw.define(slots=False, unsafe_hash=True, cache_hash=True)
class Loose:
    x: float
    late: float = lw.field(init=False)

    @functools.cached_property
    def twice(self):
        return 2 * self.x


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_keeps_other_attributes_and_drops_caches(copier):
    loose = Loose(1.0)
    loose.note, _ = "kept", (loose.twice, hash(loose))
    copied = copier(loose)
    copied.x = 3.0
    assert (copied.note, copied.twice, hasattr(copied, "late")) == ("kept", 6, False)
    assert hash(copied) == hash(Loose(3.0))


def test_a_users_state_methods_stay():
    @lw.define(slots=False)
    class Base:
        x: float

        def __setstate__(self, state):
            self.x = state["x"] + 1

    @lw.define(slots=False)
    class Child(Base):
        pass

    assert copy.copy(Base(1.0)).x == copy.copy(Child(1.0)).x == 2
