import importlib.util
import textwrap

import jax
import jax.numpy as jnp
import pytest

import leafwise as lw
from leafwise.testing import check_pytree
from tests.support import counted, paths, round_trip, run_python

needs_warp = pytest.mark.skipif(
    not importlib.util.find_spec("warp"), reason="Warp is not installed"
)


@lw.define
class Scale:
    factor: object

    def apply(self, x):
        return self.factor * x


class Plain:
    def __init__(self, factor):
        self.factor = factor

    def __eq__(self, other):
        return True

    def apply(self, x):
        return self.factor * x


def test_a_pytree_owner_is_the_child():
    assert paths(Scale(2.0).apply) == [".__self__.factor"]
    check_pytree(Scale(jnp.ones(2)).apply)
    function, traces = counted(lambda method: method(2.0))
    assert [function(Scale(factor).apply) for factor in (1.0, 3.0)] == [2, 6]
    assert len(traces) == 1


def test_another_owner_is_compared_by_identity():
    first, second = Plain(1), Plain(3)
    assert jax.tree.leaves(first.apply) == []
    assert round_trip(first.apply).__self__ is first
    function, traces = counted(lambda method: method(2.0))
    assert [function(owner.apply) for owner in (first, second, first)] == [2, 6, 2]
    assert len(traces) == 2


@pytest.mark.parametrize("jit", [jax.jit, lw.filter_jit])
@pytest.mark.parametrize("other", [None, jnp.ones(1), (n for n in [1])])
def test_a_change_to_another_owner_gives_the_new_result(jit, other):
    owner, function = Plain(1), jit(lambda method: method(2.0))
    owner.other = other
    for owner.factor in (1, 3, 1):
        assert function(owner.apply) == 2 * owner.factor


HANDLES = """
    import warp, leafwise, jax
    a, b = warp.zeros(2, device="cpu"), warp.zeros(2, device="cpu")
    assert jax.tree.leaves(a) == []
    assert jax.jit(lambda x: x)(a) is a
    assert jax.jit(lambda x: x)(b) is b
"""


@needs_warp
def test_a_warp_array_is_a_handle_in_both_import_orders():
    run_python(HANDLES)
    exec(textwrap.dedent(HANDLES), {})  # This process has imported leafwise first.


@needs_warp
def test_the_prelude_can_be_turned_off_and_leaves_other_registrations_alone():
    code = """
        import importlib, os, types, jax, leafwise, warp
        for cls in (types.MethodType, warp.array):
            assert not jax.tree_util.is_tree_node(cls)
            jax.tree_util.register_pytree_node(cls, lambda _: ([7], None), lambda *_: None)
        del os.environ["LEAFWISE_PRELUDE"]
        importlib.reload(leafwise.tree.prelude)
        assert jax.tree.leaves([warp.zeros(1, device="cpu"), jax.config.update]) == [7, 7]
    """
    run_python(code, env={"LEAFWISE_PRELUDE": "0"})
