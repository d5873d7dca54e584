"""Trees with enough leaves to be cut at hidden offsets, against plain slices."""

import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax.experimental.jet import jet
from jax.sharding import AxisType

import leafwise as lw
from leafwise.testing import assert_equal

LEAVES = [np.zeros(shape, "f4") for shape in [(2,), (), (1, 2), (0,)] * 7]
VECTOR = np.linspace(-1, 1, 35, dtype="f4")


def reordered(leaves, xp=jnp):
    return xp.concatenate([leaf.ravel() for leaf in reversed(leaves[:-3])])


def loss(flat):
    return (
        jnp.sum(
            jnp.sin(jax.lax.optimization_barrier(flat)) * jnp.linspace(0, 0.1, flat.size)
        )
        ** 2
    )


@pytest.mark.exhaustive
@settings(max_examples=8)
@given(st.lists(st.sampled_from([0, 1, 1, 2, 3, 8, 90]), min_size=20, max_size=60))
@example([0] * 30)
@example([1] * 64)
def test_the_pieces_of_any_sizes_are_those_of_numpy(sizes):
    test_the_pieces_and_their_join_are_those_of_numpy(sizes)


@pytest.mark.parametrize(
    "sizes", [[1] + [0] * 25, [40_000] + [1] * 25], ids=["empty", "large"]
)
def test_the_pieces_and_their_join_are_those_of_numpy(sizes):
    structure = lw.ravel([np.zeros(size, "f4") for size in sizes])[1]
    vectors = np.arange(2 * sum(sizes), dtype="f4").reshape(2, sum(sizes))

    def cut_and_join(vectors):
        pieces, pull = jax.vjp(structure.unravel, vectors)
        return pieces, pull(pieces)[0], structure.ravel([piece[1] for piece in pieces])

    pieces, pulled, joined = jax.jit(cut_and_join)(vectors)
    assert_equal(pieces, np.split(vectors, list(itertools.accumulate(sizes))[:-1], axis=-1))
    assert_equal([pulled, joined], [vectors, vectors[1]])


TRANSFORMS = {
    "grad": jax.value_and_grad,
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x * x,)),
    "hessian": jax.hessian,
    "reverse twice": lambda f: jax.grad(lambda x: jnp.sum(jax.grad(f)(x) ** 2)),
    "vmap": lambda f: lambda x: jax.vmap(jax.grad(f), 1)(jnp.stack([x, -x], 1)),
    "scan and remat": lambda f: jax.grad(
        lambda x: jax.lax.fori_loop(0, 2, lambda _, y: y + jax.checkpoint(f)(y), x)[0]
    ),
}


# The Hessian takes both kinds of derivative, and `vmap`.
@pytest.mark.parametrize(
    "name",
    [
        name if name == "hessian" else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in TRANSFORMS
    ],
)
def test_transforms_agree_with_indexing(name):
    transform = TRANSFORMS[name]
    unravel = lw.ravel(LEAVES)[1].unravel
    order = reordered(np.split(np.arange(35), np.cumsum([x.size for x in LEAVES])[:-1]), np)
    ours = jax.jit(transform(lambda x: loss(reordered(unravel(x)))))(VECTOR)
    theirs = jax.jit(transform(lambda x: loss(x[order])))(VECTOR)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4)


def test_unravel_transposes_to_ravel():
    structure = lw.ravel(LEAVES)[1]
    transposed = jax.linear_transpose(structure.unravel, VECTOR)
    assert_equal(jax.jit(transposed)(structure.unravel(VECTOR))[0], VECTOR)


@pytest.mark.exhaustive
def test_gradients_pass_through_pack_and_leaves_of_other_dtypes():
    def total(x):
        leaves = lw.pack([x * n for n in range(30)] + [jnp.arange(30)]).unpack()
        vector, structure = lw.ravel(leaves)
        return sum(structure.unravel(vector)[:30])

    assert jax.grad(total)(1.0) == jax.jit(jax.grad(total))(1.0) == 435


def test_export_with_a_symbolic_batch():
    structure = lw.ravel(LEAVES)[1]
    function = jax.jit(lambda x: sum(jnp.sum(y**2) for y in structure.unravel(x)))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 35"), "f4")
    stored = jax.export.export(function)(shape).serialize(vjp_order=1)
    loaded, batch = jax.export.deserialize(stored), np.stack([VECTOR] * 3)
    np.testing.assert_allclose(loaded.call(batch), np.sum(batch**2), rtol=1e-5)
    np.testing.assert_allclose(jax.grad(loaded.call)(batch), 2 * batch)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_gradients_on_a_mesh(axis_type):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,))
    split = jax.NamedSharding(mesh, jax.P("x"))
    vector, structure = lw.ravel([jax.device_put(np.ones(4, "f4"), split)] * 30)
    plain = lw.ravel([np.ones(1, "f4")] * 30)[1]

    def gradient(structure):
        return jax.grad(
            lambda x: sum(n * y.sum() for n, y in enumerate(structure.unravel(x)))
        )

    with jax.set_mesh(mesh):
        vector = jax.device_put(vector, split)
        whole = jax.jit(gradient(structure))(vector)
        each = jax.shard_map(gradient(plain), in_specs=jax.P("x"), out_specs=jax.P("x"))
        assert jax.jit(each)(vector).tolist() == list(range(30)) * 4
    assert whole.tolist() == np.repeat(range(30), 4).tolist()


def test_layers_differ_in_no_constant_offset():
    """That is what lets XLA compile one kernel for all of them."""
    vector, structure = lw.ravel([jnp.ones(3)] * 25)

    def network(vector):
        return math.prod(jnp.tanh(leaf).sum() for leaf in structure.unravel(vector))

    text = jax.jit(jax.grad(network)).lower(vector).compile().as_text()
    kernels = re.findall(r"^%fused_computation.*?^}", text, re.MULTILINE | re.DOTALL)
    slicing = [kernel for kernel in kernels if "slice(" in kernel]
    assert slicing
    assert not [
        kernel for kernel in slicing if re.search(r" slice\(|s32.*constant", kernel)
    ]


@pytest.mark.parametrize(
    "leaves_per_layer",
    [5, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (9, 13))],
)
def test_layers_are_joined_by_the_same_few_kernels(leaves_per_layer):
    layer = [np.zeros(n + 1, "f4") for n in range(leaves_per_layer)]
    leaves = [np.zeros(50, "f4"), *layer * 12]
    vector, structure = lw.ravel(leaves)
    for join in structure.ravel, jax.vjp(structure.unravel, vector)[1]:
        text = jax.jit(join).lower(leaves).compile().as_text()
        # The first group, those that repeat, any rest, and the join of the groups.
        assert len(set(re.findall(r"(\S+) concatenate\(", text))) in (3, 4)


@pytest.mark.exhaustive
def test_a_series_in_the_vector_of_many_leaves():
    vector, structure = lw.ravel([jnp.full(2, 2.0)] * 25)
    direction = jnp.ones_like(vector)

    def cubes(*leaves):
        return sum((leaf * leaf * leaf).sum() for leaf in leaves)

    def slope(x):
        return jax.jvp(lambda x: cubes(*structure.unravel(x)), (x,), (direction,))[1]

    terms = [structure.unravel(term) for term in (direction, 0 * direction)]
    _, series = jet(cubes, structure.unravel(vector), list(zip(*terms, strict=True)))
    np.testing.assert_allclose([series, jax.jvp(slope, (vector,), (direction,))], 600, 1e-5)
