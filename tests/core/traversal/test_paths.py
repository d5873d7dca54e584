import sys

import jax
import jax.numpy as jnp
import pytest

import leafwise as lw
from leafwise import tree
from leafwise._core.leaves._nodes import MAX_DEPTH
from tests.support import A, Layer, S

WALKS = {
    "ravel": lw.ravel,
    "pack": lw.pack,
    "partition": tree.partition,
    "summary": tree.summary,
    "diff": lambda t: tree.diff(t, t),
    "equal": lambda t: tree.equal(t, t),
    "where": lambda t: tree.where(True, t, t),
    "stack": lambda t: tree.unstack(tree.stack([t, t])),
    "mask": lambda t: tree.mask(t, lambda m: m.x),
    "apply": lambda t: tree.apply(t, lambda m: m.x, lambda x: x),
    "filter_jit": lw.filter_jit(lambda t: 0),
    "filter_grad": lw.filter_grad(lambda t: 0.0),
    "lax": lambda t: lw.lax.fori_loop(0, 1, lambda _, t: t, t),
}
each_walk = pytest.mark.parametrize("walk", WALKS.values(), ids=WALKS)


def nested(depth, wrap=lambda inner: A(inner, "s")):
    value = jnp.ones(1)
    for _ in range(depth):
        value = wrap(value)
    return value


@each_walk
def test_a_cycle_is_named_and_the_process_stays_usable(walk):
    a = A(None, "s")
    a.x = [a, a]
    for _ in range(12):  # Enough to use up the stack, if each failure leaked its depth.
        with pytest.raises(ValueError, match=r"cycle: \S*\.x\[0\] is the same A as"):
            walk(a)
    assert len(jax.tree.leaves(nested(200))) == 1


@each_walk
def test_nesting_works_up_to_the_limit_and_is_refused_past_it(walk):
    walk(nested(MAX_DEPTH - 6))
    with pytest.raises(ValueError, match=f"deeper than {MAX_DEPTH}"):
        walk(nested(5000))


def test_deep_instances_compare_hash_print_and_update():
    deep = nested(200, Layer)
    assert deep == nested(200, Layer)
    assert hash(deep) == hash(nested(200, Layer))
    assert "..." in repr(deep)

    def innermost(layer):
        for _ in range(200):
            layer = layer.w
        return layer

    assert innermost(tree.update(deep, innermost, 7)) == 7


def test_a_shared_subtree_is_no_cycle():
    shared = [1.0]
    assert "2 leaves" in tree.summary([shared, shared])


@pytest.mark.parametrize("name", ["summary", "diff", "mask", "apply", "partition"])
def test_the_number_of_calls_is_linear_in_the_leaves(name):
    def calls(count):
        events = []
        value = A([S(1.0, "s") for _ in range(count)], "s")
        sys.setprofile(lambda *_: events.append(None))
        try:
            WALKS[name](value)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(1200) < 4.4 * calls(300)
