import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import pytest

from leafwise.testing import assert_equal, check_pytree
from tests.foreign import each_library, network
from tests.support import S


def registered(flatten, unflatten, **attributes):
    class Box:
        def __init__(self, x, s="s"):
            self.x, self.s = x, s

    jtu.register_pytree_node(
        Box, flatten, lambda aux, children: Box(*unflatten(aux, *children))
    )
    box = Box(jnp.ones(2))
    vars(box).update(attributes)
    return box


class Careless:
    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        return True


def sound(box):
    return [box.x], box.s


@each_library
def test_sound_classes_pass(cls):
    assert check_pytree(network(cls)) is None
    assert check_pytree(registered(sound, lambda s, x: (x, s))) is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: registered(sound, lambda s, x: (jnp.asarray(x), s)),
            r"Law 1.*Box at \[0\].*as given",
        ),
        (
            lambda: registered(sound, lambda s, x: (x.reshape(-1), s)),
            "Law 1.*AttributeError",
        ),
        (
            lambda: registered(sound, lambda s, x: (x, s), s=[1]),
            r"Law 2.*aliases a list \(s\)",
        ),
        (
            lambda: registered(sound, lambda s, x: (x, s), s=jnp.ones(2)),
            "Law 2.*holds the array",
        ),
        (
            lambda: registered(lambda b: ([b.x], object()), lambda s, x: (x,)),
            "Law 2.*retraces",
        ),
        (
            lambda: registered(lambda b: ([b.x], Careless(b.s)), lambda s, x: (x, s.value)),
            "Law 2.*ignores it",
        ),
        (
            lambda: registered(sound, lambda s, x: (x, s), extra=1),
            "Law 3.*drops its attribute 'extra'",
        ),
        (
            lambda: registered(lambda b: ([b.x], None), lambda s, x: (x,), s="t"),
            "Law 3.*changes its attribute 's'",
        ),
    ],
)
def test_each_broken_law_is_named(make, message):
    with pytest.raises(AssertionError, match=message):
        check_pytree([make()])


def test_an_unregistered_class_fails():
    with pytest.raises(AssertionError, match="no pytree"):
        check_pytree(Careless(1))


def test_assert_equal_prints_the_diff():
    with pytest.raises(
        AssertionError, match=r"(?s)\.x: value differs: 1\.0 != 2\.0.*\.s: static"
    ):
        assert_equal(S(1.0, "a"), S(2.0, "b"))


def test_the_check_is_the_same_without_jit():
    with jax.disable_jit():
        check_pytree(S(jnp.ones(2), "s"))
