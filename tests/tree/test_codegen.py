import inspect
import traceback

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import pytest

import leafwise as lw
from leafwise.tree.codegen import codegen_pytree_functions
from tests.support import S, paths, round_trip


def test_the_callbacks_suit_jax_and_show_their_source():
    class Point:
        __slots__ = ("unit", "x")

    functions = codegen_pytree_functions(Point, ["x"], ["unit"])
    assert not jtu.is_tree_node(Point)
    for name, function in functions._asdict().items():
        assert inspect.getsource(function).startswith(f"def {name}(")
    jtu.register_pytree_node(Point, *functions)
    point = functions.unflatten(("m",), [1.0])
    assert paths(point) == [".x"]
    assert round_trip(point).unit == "m"


def test_tracebacks_show_the_generated_line():
    s = S(1, 2)
    s.s = jnp.ones(1)
    with pytest.raises(lw.StaticFieldError) as caught:
        jax.tree.leaves(s)
    assert "freeze(v1, 'S.s')" in "".join(traceback.format_exception(caught.value))
