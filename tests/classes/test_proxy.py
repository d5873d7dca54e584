import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise.testing import check_pytree
from tests.support import COPIERS, Model, S, paths

ONES = np.ones(2, np.float32)


class Mesh:
    __slots__ = ("name", "points")

    def __init__(self, points):
        self.points, self.name = points, "mesh"

    def __call__(self, scale):
        return scale * self.points.sum()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ((ONES, "static"), ["[0]"]),
        ({"a": [1, S("text", 2), S(ONES, 2)]}, ["['a'][2].x"]),
        (types.SimpleNamespace(a=ONES, n=3), [".a"]),
        (Mesh(ONES), [".points"]),
        (ONES, [".__wrapped__"]),
        ("text", []),
        ({1, 2}, []),
        (len, []),
        (None, []),
    ],
)
def test_arrays_show_and_the_rest_is_static(value, expected):
    proxy = lw.PyTreeProxy(value)
    assert paths(proxy) == expected
    check_pytree(proxy)
    result = jax.jit(lambda p: p)(proxy)
    assert isinstance(result, lw.PyTreeProxy)
    for copier in COPIERS:
        assert jax.tree.structure(copier(proxy)) == jax.tree.structure(proxy)
        zeros = jax.tree.map(lambda _: 1e3, proxy)
        assert jax.tree.structure(copier(zeros)) == jax.tree.structure(proxy)


def test_it_is_transparent():
    mesh = Mesh(jnp.ones(2))
    proxy = lw.PyTreeProxy(mesh)
    assert isinstance(proxy, Mesh)
    assert proxy.__wrapped__ is mesh
    assert jax.grad(lambda p: p(3.0))(proxy).points.tolist() == [3, 3]
    proxy.name = "renamed"
    assert mesh.name == "renamed"


def test_its_static_parts_can_be_listed_and_edited():
    proxy = lw.PyTreeProxy(Mesh(ONES))
    edited = lw.tree.update(proxy, lambda p: p.name, "new")
    assert (edited.name, edited(1), proxy.name) == ("new", 2, "mesh")
    assert [found.path for found in lw.tree.diff(proxy, edited)] == [".name"]
    assert lw.tree.summary(proxy).endswith("1 static")


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: [m]])
def test_the_marks_of_a_wrapped_class_hold(wrap):
    structure = lw.ravel(lw.PyTreeProxy(wrap(Model(["text"]))))[1]
    assert structure.bounds()[1].tolist() == [10]


def test_only_a_callable_gives_a_callable_proxy():
    assert lw.PyTreeProxy(len)("ab") == 2
    assert lw.PyTreeProxy(lambda: 1)() == 1
    assert not callable(lw.PyTreeProxy([1]))


@pytest.mark.parametrize("wrap", [lambda bound: bound, lambda bound: [bound, "label"]])
def test_a_node_inside_keeps_its_own_static_items(wrap):
    proxy = lw.PyTreeProxy(wrap(lw.partial(max, [], 0, key=len)))
    leaves, treedef = jax.tree.flatten(proxy)
    rebuilt = treedef.unflatten(leaves)
    assert jax.tree.leaves(rebuilt.__wrapped__) == jax.tree.leaves(proxy.__wrapped__)
    assert lw.tree.diff(rebuilt, proxy) == []
