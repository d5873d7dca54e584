import enum
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise.testing import check_pytree
from tests.support import COPIERS, Lazy, P, S, counted, paths, run_python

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
    assert result.name == "<unknown>"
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

    assert [member.value for member in E] == [0, 5, 1, 6]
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
    assert P.A.isin([P.A]) is True
    assert P.A.isin() is False
    with pytest.raises(IndexError, match="batch of 3"):
        phases[3]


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


class Level(lw.Enum, compare="array"):
    HIGH = 7
    LOW = -3
    MID = 2


COMPARISONS = [getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")]


@pytest.mark.parametrize("compare", COMPARISONS)
@pytest.mark.parametrize(("cls", "kind"), [(P, bool), (Level, np.bool_)])
def test_members_compare_by_value(compare, cls, kind):
    values = np.array([member.value for member in cls], np.int32)
    jitted = jax.jit(compare)
    for a in cls:
        expected = compare(a.value, values).tolist()
        assert [compare(a, b) for b in cls] == [jitted(a, b) for b in cls] == expected
        assert {type(compare(a, b)) for b in cls} == {kind}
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


def test_compare_array_means_the_same_in_and_out_of_jit():
    def flags(level):
        found = level == Level.LOW, level > Level.LOW, level.isin(Level.MID), level.isin()
        return [(~flag).astype(jnp.int32) for flag in found]

    assert flags(Level.LOW) == jax.jit(flags)(Level.LOW) == [0, 1, 1, 1]
    assert (S(Level.LOW, Level.MID) == S(Level.LOW, Level.MID)) is True


def test_options_are_inherited_and_checked():
    class Base(lw.Enum, compare="array"):
        pass

    assert type(Base("E", "A").A.isin()) is np.bool_
    with pytest.raises(ValueError, match="E has compare='numpy'"):

        class E(lw.Enum, compare="numpy"):
            A = 0


@pytest.mark.parametrize("bases", [(lw.Enum, enum.Flag), (enum.Flag, lw.Enum)])
def test_a_flag_is_told(bases):
    with pytest.warns(lw.LeafwiseWarning, match=r"F mixes in enum\.Flag") as caught:

        class F(*bases):
            A = 1
            B = 2

    assert [warning.filename for warning in caught] == [__file__]
    assert identity(F.B) is F.B
    with pytest.raises(ValueError, match=r"Drop enum\.Flag"):
        F.A | F.B
    with pytest.raises(TypeError, match=r"G mixes in enum\.Flag"):

        class G(*bases):
            NONE = 0
            A = 1


def test_cloudpickle_takes_an_enum_from_main_to_a_fresh_process(tmp_path):
    pytest.importorskip("cloudpickle")
    write = """
        import sys, cloudpickle, numpy as np, leafwise as lw

        class Phase(lw.Enum):
            A = 3
            B = 5
            FIRST = 3

            def twice(self):
                return 2 * self.value

        class Mode(lw.Enum, resolve=False, compare="array"):
            A = 0

        stored = cloudpickle.dumps((Phase.B, Phase(np.array([5, 3])), Mode.A))
        assert cloudpickle.loads(stored)[0] is Phase.B
        open(sys.argv[1], "wb").write(stored)
    """
    read = """
        import sys, pickle, jax, numpy as np

        for _ in range(2):  # A worker gets the class again with each task.
            member, batch, mode = pickle.load(open(sys.argv[1], "rb"))
        Phase, identity = type(member), jax.jit(lambda x: x)
        assert identity(member) is Phase.B and jax.jit(Phase.twice)(member) == 10
        assert identity(batch).tolist() == [Phase.B, Phase.FIRST]
        assert identity(mode) is not mode and identity(mode) == mode
        assert type(mode == mode) is np.bool_
    """
    run_python(write, tmp_path / "enums")
    run_python(read, tmp_path / "enums")
    assert b"leafwise._" not in (tmp_path / "enums").read_bytes()
