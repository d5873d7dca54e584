import gc

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise._core.fields import _auto
from tests.support import COPIERS, A, counted, paths, round_trip

ONES = np.ones(2, np.float32)


@pytest.fixture(params=["array", "mixed"])
def a(request):
    array = jnp.full(2, 2.0)
    return A(jnp.ones(2), array if request.param == "array" else ["relu", array])


def total(a):
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(a))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (("a", "b"), []),
        ((2, 3), []),
        (1.5, []),
        (None, []),
        (len, []),
        ({1: "a", "b": 2}, []),
        (np.array(["a"]), []),
        (ONES, [".s"]),
        (np.float32(1), [".s"]),
        ([ONES, "a"], [".s[0]"]),
        ({"k": (3, [(2, 3), ONES]), "n": 2}, [".s['k'][1][1]"]),
        (A(1.0, "a"), [".s.x"]),
    ],
)
def test_role_follows_the_value(value, expected):
    assert paths(A(None, value)) == expected
    assert jax.jit(lambda a: a)(A(None, value)) == A(None, value)


def test_a_shape_stays_concrete_under_jit():
    assert jax.jit(lambda a: jnp.zeros(a.s[1]) + a.s[0][0])(
        A(None, [ONES, (2, 3)])
    ).shape == (2, 3)


def test_a_static_value_has_no_placeholder_child():
    assert len(jax.tree.structure(A(1, "a")).children()) == 1


def test_ahead_of_time_compilation(a):
    assert jax.jit(total).lower(a).compile()(a) == 10


def test_jacfwd(a):
    assert jax.jacfwd(total)(a) == jax.tree.map(lambda leaf: 2 * leaf, a)


def test_custom_vjp(a):
    function = jax.custom_vjp(total)
    function.defvjp(
        lambda a: (total(a), a), lambda a, g: (jax.tree.map(lambda x: g * x, a),)
    )
    assert jax.grad(function)(a) == a


@pytest.mark.parametrize("convert", [jax.device_get, lambda a: jax.eval_shape(lambda: a)])
def test_abstract_and_host_values_keep_the_treedef(a, convert):
    assert jax.tree.structure(jax.tree.map(lambda x: x, convert(a))) == jax.tree.structure(
        a
    )


def test_in_axes_is_never_silently_unmapped():
    batch = A(jnp.ones((3, 2)), jnp.ones((3, 2)))
    # JAX 0.10 fails with an AttributeError while it words its own ValueError.
    with pytest.raises((ValueError, AttributeError)):
        jax.vmap(total, in_axes=(A(0, 0),))(batch)
    axes = jax.tree.map(lambda _: 0, batch)
    assert jax.vmap(total, in_axes=(axes,))(batch).tolist() == [4, 4, 4]


def test_a_numpy_array_changed_in_place_gives_the_new_result():
    function, traces = counted(lambda a: a.s.sum())
    a = A(None, np.ones(2))
    assert function(a) == 2
    a.s[0] = 5
    assert function(a) == 6
    assert len(traces) == 1


def test_assignment_decides_afresh_even_for_the_same_object(a):
    zeros = jax.tree.map(lambda _: 0, a)
    zeros.x = 1
    assert jax.tree.leaves(zeros) == [1, 0]
    zeros.s = zeros.s
    assert jax.tree.leaves(zeros) == [1]


@pytest.mark.parametrize("copier", COPIERS)
def test_copies_keep_the_role(a, copier):
    assert jax.tree.structure(copier(jax.tree.map(lambda _: 1e3, a))) == jax.tree.structure(
        a
    )


def test_a_pinned_list_that_grows_is_decided_afresh():
    zeros = jax.tree.map(lambda _: 0, A(None, [ONES, "a"]))
    zeros.s.append(ONES)
    assert paths(zeros) == [".s[2]"]


@pytest.mark.parametrize("weakref_slot", [True, False])
def test_pins_end_with_their_instances(weakref_slot):
    @lw.frozen(weakref_slot=weakref_slot)
    class Box:
        value: object = lw.auto()

    treedef = jax.tree.structure(Box(ONES))
    kept = treedef.unflatten([0])
    gc.collect()
    before = len(_auto.pins)
    for _ in range(3000):
        treedef.unflatten([0])
        assert jax.tree.leaves(Box(0)) == []
    assert len(_auto.pins) < 2 * before + 200
    assert jax.tree.leaves(round_trip(kept)) == [0]


def test_a_list_that_holds_itself_is_refused_by_field():
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match=r"A\.s.*cycle"):
        jax.tree.leaves(A(None, loop))


def test_a_constructor_shows_users_code_the_class_itself():
    seen = []

    @lw.define
    class Early:
        x: object = lw.auto()
        y: object = lw.field(
            default=attrs.Factory(lambda self: type(self), takes_self=True)
        )

    @lw.define
    class Late:
        x: object = lw.auto()
        y: object = lw.field(factory=list)

        def __attrs_post_init__(self):
            seen.append((type(self), self.x, self.y))

    class Child(Late):
        pass

    assert Early(1).y is Early
    assert (type(Late(1)), type(Child(2, 3))) == (Late, Child)
    assert seen == [(Late, 1, []), (Child, 2, 3)]


def test_a_failed_constructor_leaves_the_class_as_it_was():
    @lw.define
    class Failing:
        x: object = lw.auto()
        y: object = lw.field(factory=lambda: 1 / 0)

    obj = Failing(1, 2)
    with pytest.raises(ZeroDivisionError):
        obj.__init__(3)
    assert type(obj) is Failing
