import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import leafwise as lw
from leafwise import tree
from tests.support import A, Layer, Lazy, P, S, counted, model, paths

VALUES = {
    "array": lambda: jnp.ones(2),
    "static": lambda: (2, 3),
    "mixed": lambda: [jnp.ones(2), "relu"],
    "none": lambda: None,
    "enum": lambda: P.B,
    "lazy enum": lambda: Lazy.B,
    "enum batch": lambda: P(jnp.array([2, 0])),
}
each_value = pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)


class Block(eqx.Module):
    layer: Layer
    phase: P
    options: object = eqx.field(static=True, default=None)


@lw.frozen_static
class Options:
    order: object


@each_value
def test_filter_jit(make):
    identity, traces = counted(lambda a: a, eqx.filter_jit)
    a = A(jnp.zeros(2), make())
    assert identity(identity(a)) == a
    assert len(traces) == 1


@each_value
def test_partition_and_combine(make):
    a = A("a leaf that is no array", make())
    assert eqx.combine(*eqx.partition(a, eqx.is_array)) == a


@each_value
def test_tree_at_beside_an_auto_field(make):
    edited = eqx.tree_at(lambda a: a.x, A(jnp.zeros(2), make()), jnp.ones(2))
    assert edited == A(jnp.ones(2), make())
    assert type(edited.s) is type(make())


def test_tree_at_on_an_auto_field():
    x = jnp.zeros(2)
    assert eqx.tree_at(lambda a: a.s, A(x, x), x + 1) == A(x, x + 1)
    assert eqx.tree_at(lambda a: a.s[0], A(x, [x, "relu"]), x + 1) == A(x, [x + 1, "relu"])


def test_tree_at_on_an_enum():
    a = A(Lazy.A, Lazy.A)
    assert eqx.tree_at(lambda a: a.x, a, Lazy.B) == A(Lazy.B, Lazy.A)
    assert eqx.tree_at(lambda a: a.s, a, Lazy.B) == A(Lazy.A, Lazy.B)
    # A member gives a new leaf each time, so `tree_at` can't find it by identity.
    with pytest.raises(ValueError, match="`where` must"):
        eqx.tree_at(lambda a: a.x, A(P.A, P.A), P.B)
    assert tree.update(A(P.A, P.A), lambda a: a.x, P.B) == A(P.B, P.A)


def test_tree_at_cannot_reach_what_jax_does_not_see():
    for a in [S(1.0, "m"), A(1.0, "m"), A(1.0, [jnp.zeros(2), "relu"])]:
        with pytest.raises((TypeError, ValueError), match=r"not a leaf|`where`"):
            eqx.tree_at(lambda a: a.s, a, "s")
        assert tree.replace(a, s="s").s == "s"


def test_filter_jit_gives_members_and_tells_statics_apart():
    step, traces = counted(
        lambda s: (s.x * s.s, P.where(s.x > 0, P.B, P.C)), eqx.filter_jit
    )
    assert step(S(jnp.int8(100), 2)) == (-56, P.B)
    assert step(S(jnp.int8(100), 2.0))[0] == 200
    assert step(S(jnp.int8(-1), 2))[1] is P.C
    assert len(traces) == 2


def test_filter_grad_and_apply_updates():
    a = A(jnp.float32(3), [jnp.float32(2), "relu", P.B])
    gradient = eqx.filter_grad(lambda a: a.x * a.s[0])(a)
    assert eqx.apply_updates(a, gradient) == A(
        jnp.float32(5), [jnp.float32(5), "relu", P.B]
    )


def test_filter_vmap():
    batch = A(P(jnp.array([0, 1])), [jnp.arange(2.0), "relu"])
    assert eqx.filter_vmap(lambda a: a)(batch) == batch


def test_our_classes_inside_a_module():
    block = Block(Layer(jnp.ones(2)), P.C, Options(2))
    assert paths(block) == [".layer.w", ".layer.b", ".phase.value"]
    result = eqx.filter_jit(lambda block: block)(block)
    assert result.phase is P.C
    assert (result.layer, result.options) == (block.layer, Options(2))
    assert tree.replace(block.layer, activation="relu").activation == "relu"


def test_a_module_inside_our_classes():
    a = A(jnp.ones(2), eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0)))

    def loss(a):
        return a.s(a.x).sum()

    assert lw.filter_jit(loss)(a) == pytest.approx(loss(a))
    ours, theirs = lw.filter_grad(loss)(a), eqx.filter_grad(loss)(a)
    assert eqx.tree_equal(ours, theirs, rtol=1e-6)
    vector, structure = lw.ravel(a)
    assert loss(structure.unravel(vector)) == loss(a)


def test_serialised_leaves(tmp_path):
    def state(x, phase, lazy):
        return A([phase, lazy], [jnp.full(2, x), "relu"])

    eqx.tree_serialise_leaves(tmp_path / "state", state(1.0, P.C, Lazy.B))
    loaded = eqx.tree_deserialise_leaves(tmp_path / "state", state(0.0, P.A, Lazy.A))
    assert loaded == state(1.0, P.C, Lazy.B)


def test_a_mask_as_the_filter():
    trained, held = eqx.partition(model(), tree.mask(model(), None))
    assert (trained.scale, held.scale, held.rate) == (None, 2, None)


@pytest.mark.parametrize("grad", [lw.filter_grad, eqx.filter_grad])
def test_the_gradient_of_a_module_is_raveled(grad):
    key = jax.random.key(0)
    given = [eqx.nn.MLP(2, 1, 3, 1, key=key), key, 3, True, P.B, A(jnp.ones(1), key)]
    vector, structure = lw.ravel(given)

    def loss(given):
        return given[0](jnp.ones(2))[0]

    expected = jax.grad(lambda vector: loss(structure.unravel(vector)))(vector)
    assert jnp.allclose(structure.ravel(grad(loss)(given)), expected)
