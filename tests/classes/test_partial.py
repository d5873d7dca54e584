import inspect
import operator

import jax
import jax.numpy as jnp
import pytest

import leafwise as lw
from leafwise import tree
from leafwise.testing import check_pytree
from tests.support import COPIERS, counted, paths


@lw.frozen
class Scale:
    factor: object

    def __call__(self, x, unit="", offset=0):
        return self.factor * x + offset


def test_keys_and_roles():
    bound = lw.partial(Scale(2.0), jnp.ones(1), "m", (2, 3), True, offset=1)
    assert paths(bound) == [
        "._self_args[0]",
        "._self_kwargs['offset']",
        ".__wrapped__.factor",
    ]
    assert isinstance(bound, lw.Partial)
    check_pytree(bound)


def test_floats_are_leaves_at_any_depth():
    def energy(settings, x):
        return (
            settings["gain"] * settings["terms"][0] * jnp.full(settings["shape"], x).sum()
        )

    settings = {
        "gain": 2.0,
        "shape": (2, 3),
        "terms": [0.5, "m"],
        "names": {1: "a", "b": 2},
    }
    bound = lw.partial(energy, settings)
    slopes = jax.jit(jax.grad(lambda f: f(1.0)))(bound).args[0]
    assert slopes == settings | {"gain": 3, "terms": [12, "m"]}
    check_pytree(lw.partial(max, {"a": [0.5, 1]}, k=(1.0,)))
    with pytest.raises(TypeError, match="OrderedDict"):
        lw.partial(max, {1: 1.0, "a": 2.0})


def test_new_numbers_cause_no_retrace():
    function, traces = counted(lambda f: f(1))
    assert [function(lw.partial(operator.add, n)) for n in (1, 2)] == [2, 3]
    assert len(traces) == 1


@pytest.mark.parametrize("make", [int, jnp.int32, lambda n: jnp.full(2, n)])
def test_each_branch_runs_its_own_arguments(make):
    branches = [lw.partial(jnp.add, make(1)), lw.partial(jnp.add, make(2))]
    assert [jax.lax.switch(index, branches, 0).max() for index in (0, 1)] == [1, 2]


def test_equality_and_hash():
    assert lw.partial(max, jnp.ones(2), key=abs) == lw.partial(max, jnp.ones(2), key=abs)
    assert (
        len(
            {
                lw.partial(max, 1),
                lw.partial(max, 1),
                lw.partial(max, 1.0),
                lw.partial(min, 1),
            }
        )
        == 3
    )


@pytest.mark.parametrize("copier", COPIERS)
def test_copies(copier):
    bound = lw.partial(Scale(2.0), 3.0, unit="m")
    assert copier(bound)(offset=1) == 7
    labels = jax.tree.map(lambda _: "label", bound)
    assert jax.tree.structure(copier(labels)) == jax.tree.structure(bound)


def test_it_looks_like_functools_partial():
    bound = lw.partial(Scale(2.0), 3.0, offset=1)
    assert (bound.func, bound.args, bound.keywords) == (Scale(2.0), (3.0,), {"offset": 1})
    assert list(inspect.signature(bound).parameters) == ["unit", "offset"]
    assert bound(offset=5) == 11
    assert tree.update(bound, lambda p: p.args[0], 4.0)() == 9
    with pytest.raises(TypeError, match="callable"):
        lw.partial(1)
