import enum
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise.testing import check_pytree
from tests.support import COPIERS, Lazy, P, S, counted, paths

identity = jax.jit(lambda x: x)


def batch():
    return P(jnp.array([0, 2, 1]))


@pytest.mark.parametrize("member", [P.B, Lazy.B])
def test_the_leaf_is_an_int32_keyed_value(member):
    [leaf] = jax.tree.leaves(member)
    assert (leaf.dtype, leaf.shape, int(leaf), paths(member)) == (
        np.int32,
        (),
        1,
        [".value"],
    )
    assert type(member.value) is int
    check_pytree(member)


def test_the_leaf_stays_int32_in_x64(x64):
    assert P.where(jnp.array([True, False]), P.A, P.B).value.dtype == np.int32
    assert identity(P.B) is P.B


def test_a_scalar_resolves_to_the_member():
    assert identity(P.B) is P.B
    assert jax.device_get(P.C) is P.C
    match identity(P.B):
        case P.B:
            pass
        case _:
            pytest.fail("no match")


def test_resolve_false_keeps_the_array():
    result = identity(Lazy.B)
    assert result.name == "B"
    assert isinstance(result.value, jax.Array)
    assert result == Lazy.B
    assert result.tolist() is Lazy.B
    assert repr(result) == "Lazy(B)"


@pytest.mark.parametrize("cls", [P, Lazy])
def test_while_loop(cls):
    def body(carry):
        return cls.where(carry[1] >= 2, cls.B, cls.A), carry[1] + 1

    phase, count = jax.lax.while_loop(lambda carry: carry[0] != cls.B, body, (cls.A, 0))
    assert phase == cls.B
    assert count == 3


def test_all_members_share_one_trace():
    function, traces = counted(lambda p: p == P.A)
    assert [bool(function(p)) for p in P] == [True, False, False]
    assert len(traces) == 1


def test_a_static_member_is_a_plain_branch():
    function = jax.jit(lambda cfg: 1 if cfg.s == P.A else 2)
    assert [function(S(None, P.A)), function(S(None, P.B))] == [1, 2]


def test_auto_never_repeats_a_value():
    class E(lw.Enum):
        Z = enum.auto()
        A = 5
        B = 1
        C = enum.auto()
        ALIAS = 1
        FIRST = Z
        D = enum.auto()

    assert [member.value for member in E] == [0, 5, 1, 6, 7]
    assert E.ALIAS is E.B
    assert [member.value for member in lw.Enum("F", "X Y")] == [0, 1]


@pytest.mark.parametrize("value", ["a", 1.0, 2**31, True, (1, 2), None])
def test_a_value_that_is_no_int32_is_refused(value):
    with pytest.raises(ValueError, match=r"E\.A .*int32"):

        class E(lw.Enum):
            A = value


@pytest.mark.parametrize(
    "value",
    [
        99,
        "B",
        1.7,
        1.0,
        True,
        None,
        np.array([0, 7]),
        np.ones(2),
        np.array([2**32]),
        Lazy.A,
    ],
)
def test_invalid_values(value):
    with pytest.raises(ValueError, match="not a valid P"):
        P(value)


def test_valid_values():
    assert P(1) is P(np.int8(1)) is P(jnp.array(1)) is P(P.B) is P.B
    assert jax.jit(lambda x: P(x))(2) is P.C
    assert jax.vmap(P)(jnp.arange(2)).tolist() == [P.A, P.B]


def test_transformations():
    assert identity.lower(P.B).compile()(P.C) is P.C
    assert jax.eval_shape(identity, P.B).value.dtype == np.int32
    zero = jax.tree.map(lambda _: np.zeros((), jax.dtypes.float0), P.B)
    assert jax.jvp(lambda x, p: x * p.value, (1.0, P.C), (1.0, zero))[1] == 2


def test_batches():
    phases = batch()
    assert phases.name == "<unknown>"
    assert repr(phases) == "P([A, C, B])"
    assert phases[1] is P.C
    assert phases[1:].tolist() == list(phases)[1:] == [P.C, P.B]
    assert (
        (phases == P.C).tolist()
        == (np.full(3, 2) == phases).tolist()
        == [False, True, False]
    )
    assert (
        phases.isin(P.A, P.B).tolist()
        == phases.isin({P.A, P.B}).tolist()
        == [True, False, True]
    )
    assert P.A.isin([P.A]) is np.True_
    assert P.A.isin() is np.False_
    assert (phases.shape, phases.ndim, P.A.shape, P.A.ndim) == ((3,), 1, (), 0)


INDICES = [0, -2, 2, -3, (1, 0), (2, 0), (0, -3), (..., 2), (slice(None), 1), [1, 0], [2]]
INDICES += [np.array([0, 2]), (jnp.array(2), 0), (0, 0, 0), np.array([True, False]), None]


@pytest.mark.parametrize("index", INDICES, ids=repr)
def test_a_batch_is_indexed_as_numpy_is(index):
    values = np.array([[0, 1], [2, 0]])
    for grid in (P(values), jax.device_get(P(values))):
        try:
            expected = P(values[index]).tolist()
        except IndexError:
            with pytest.raises(IndexError):
                grid[index]
        else:
            assert grid[index].tolist() == expected


def test_a_traced_index_beside_a_concrete_one():
    grid = P([[0, 1], [2, 0]])
    assert jax.jit(lambda i: grid[i, 0])(1) is P.C
    with pytest.raises(IndexError):
        jax.jit(lambda i: grid[i, 2])(1)


def test_a_name_is_never_wrong():
    with pytest.raises(TypeError, match=r"no name.*Compare"):
        jax.jit(lambda p: p.name == "A")(P.A)
    assert jax.jit(lambda p: len(p.name))(batch()) == len(batch().name)
    assert jax.eval_shape(identity, P.A).name == "<unknown>"
    fields = lw.Enum("Fields", "name shape ndim")
    assert (fields.shape.name, fields.name.shape, fields.ndim.value) == ("shape", (), 2)


def test_lists_and_object_arrays_are_batches():
    members = [P.A, P.B]
    for given in ([0, 1], (P.A, 1), np.array(members), [jnp.array(0), np.int8(1)]):
        assert P(given).tolist() == members
    assert jax.jit(lambda n: P([0, n]))(1).tolist() == members
    for equal in (np.array(members) == P.A, np.array(members) == P.A, P([0, 0]) == members):
        assert equal.tolist() == [True, False]


def test_a_class_has_its_own_missing():
    class E(lw.Enum):
        OTHER = 0
        KNOWN = 1

        @classmethod
        def _missing_(cls, value):
            return cls.__members__.get(value.upper()) if type(value) is str else cls.OTHER

    assert (E(7), E("known")) == (E.OTHER, E.KNOWN)
    assert E(np.array([1, 7])).tolist() == [E.KNOWN, E.OTHER]
    with pytest.raises(ValueError, match="not a valid E"):
        E("neither")


@pytest.mark.parametrize("copier", COPIERS)
def test_copies(copier):
    assert copier(P.B) is P.B
    assert copier(batch()).tolist() == batch().tolist()


def test_truth_needs_one_concrete_value():
    assert bool(P.A) is True
    for action in (lambda: bool(batch()), lambda: jax.jit(bool)(P.A)):
        with pytest.raises(TypeError, match="no truth value"):
            action()


def test_an_int_is_never_silently_unequal_under_jit():
    with pytest.raises(TypeError, match="with a member"):
        jax.jit(lambda p: p == 1)(P.B)


def test_select_and_where_check_their_choices():
    x = jnp.arange(3)
    assert P.select([x < 1, x < 2], [P.C, P.B], P.A).tolist() == [P.C, P.B, P.A]
    assert P.where(True, P.A, P.B) is P.A
    with pytest.raises(TypeError, match="Expected a P"):
        P.where(True, Lazy.A, Lazy.B)


def test_switch():
    class E(lw.Enum):
        UP = 7
        DOWN = -3

    branches = {E.DOWN: lambda x: x - 1, E.UP: lambda x: x + 1}
    assert E.UP.switch(branches, 1) == 2
    assert jax.vmap(lambda e: e.switch(branches, 1))(E(jnp.array([-3, 7]))).tolist() == [
        0,
        2,
    ]
    with pytest.raises(ValueError, match=r"no branch for E\.DOWN"):
        E.UP.switch({E.UP: abs}, 1)
    with pytest.raises(TypeError, match="vmap"):
        E(jnp.array([7])).switch(branches, 1)


def test_a_member_survives_donation():
    step = jax.jit(lambda p: P.where(p == P.A, P.B, P.A), donate_argnums=0)
    assert [step(P.A), step(P.A), step(P.B)] == [P.B, P.B, P.A]


def test_first_use_inside_a_trace_leaks_no_tracer():
    class E(lw.Enum):
        A = 0

    with jax.checking_leaks():
        assert jax.jit(lambda: E.A)() is E.A
    assert identity(E.A) is E.A


class Level(lw.Enum):
    HIGH = 7
    LOW = -3
    MID = 2


COMPARISONS = [getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")]


@pytest.mark.parametrize("compare", COMPARISONS)
@pytest.mark.parametrize("cls", [P, Level])
def test_members_compare_by_value(compare, cls):
    values = np.array([member.value for member in cls], np.int32)
    jitted = jax.jit(compare)
    for a in cls:
        expected = compare(a.value, values).tolist()
        assert [compare(a, b) for b in cls] == [jitted(a, b) for b in cls] == expected
        assert {type(compare(a, b)) for b in cls} == {np.bool_}
        for many in (cls(values), values, jnp.asarray(values)):
            assert compare(a, many).tolist() == expected
            assert compare(many, a).tolist() == compare(values, a.value).tolist()


@pytest.mark.parametrize("other", [1, Lazy.A, "A", None])
def test_members_have_no_order_with_other_types(other):
    for less in (lambda p: p < other, jax.jit(lambda p: p < other)):
        with pytest.raises(TypeError):
            less(P.A)


def test_a_dict_keyed_by_members_crosses_jit():
    result = identity({Level.HIGH: 1.0, Level.LOW: 2.0, Level.MID: 3.0})
    assert list(result.items()) == [(Level.LOW, 2), (Level.MID, 3), (Level.HIGH, 1)]


def test_a_comparison_means_the_same_in_and_out_of_jit():
    def flags(level):
        found = level == Level.LOW, level > Level.LOW, level.isin(Level.MID), level.isin()
        found += level != P.A, level != None  # noqa: E711
        return [(~flag).astype(jnp.int32) for flag in found]

    assert flags(Level.LOW) == jax.jit(flags)(Level.LOW) == [0, 1, 1, 1, 0, 0]
    assert (S(Level.LOW, Level.MID) == S(Level.LOW, Level.MID)) is True


Gear = lw.Enum("Gear", "LOW HIGH")


def test_an_enum_from_a_call_belongs_to_the_callers_module():
    assert Gear.__module__ == __name__
    assert COPIERS[-1](Gear.HIGH) is Gear.HIGH


def test_resolve_is_inherited():
    class Base(lw.Enum, resolve=False):
        pass

    member = Base("E", "A").A
    assert identity(member) is not member


@pytest.mark.parametrize("bases", [(lw.Enum, enum.Flag), (enum.Flag, lw.Enum)])
def test_a_flag_is_refused(bases):
    with pytest.raises(TypeError, match=r"F mixes in enum\.Flag.*isin"):

        class F(*bases):
            A = 1
