"""The rule for batches: each function gives what a Python loop over the rows gives.

The expected batches are made with `np.stack`, so no function here is its own oracle.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import sparse

import leafwise as lw
from leafwise import tree
from tests.support import A, P, S

# All axes have one length, so that no shape check can hide a wrong axis.
SIZE = 3
TIME = 1700000001.0

MODES = {"eager": (jnp, lambda f: f), "jit": (jnp, jax.jit), "numpy": (np, lambda f: f)}
each_mode = pytest.mark.parametrize("mode", MODES)
# JAX compiles each example, so by default only NumPy, which runs the same kernels, is swept.
each_swept_mode = pytest.mark.parametrize(
    "mode",
    ["numpy", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("eager", "jit"))],
)
axes = st.sampled_from([0, 1, -1])
masks = st.lists(st.booleans(), min_size=SIZE, max_size=SIZE).map(np.array)
positions = st.integers(-SIZE, SIZE - 1)
bounds = st.none() | st.integers(-4, 4)
indices = (
    positions
    | masks
    | st.lists(positions, max_size=4)
    | st.builds(slice, bounds, bounds, st.sampled_from([None, 2, -1]))
)


def arrays(number, mode):
    """Give the arrays of one row. NumPy's have values that JAX can't hold."""
    v = np.arange(SIZE) + 10 * number
    m = np.add.outer(100 * v, v)
    if mode == "numpy":
        return [v + TIME, m + 2**40, np.array([f"row {n}" for n in v]), v.astype("M8[D]")]
    return [v.astype("f4"), m.astype("i4")]


def dressed(leaves, mode):
    first, *others = map(MODES[mode][0].asarray, leaves)
    return {"a": A(first, "s"), "others": others, "f": S(None, len), "n": 3}


def row(number, mode):
    return dressed(arrays(number, mode), mode)


def batch(numbers, axis, mode):
    # One more row is stacked and dropped, so that there may be none.
    columns = zip(*(arrays(number, mode) for number in [*numbers, 0]), strict=True)
    return dressed([np.delete(np.stack(c, axis), -1, axis) for c in columns], mode)


def assert_same(found, expected):
    """Compare exactly, with the library of each array. The setting may have got the axis."""
    assert np.all(np.asarray(found["n"]) == 3)
    ours, theirs = (jax.tree.flatten(each | {"n": None}) for each in (found, expected))
    assert ours[1] == theirs[1]
    for a, b in zip(ours[0], theirs[0], strict=True):
        assert type(a) is type(b)
        assert a.dtype == b.dtype or a.dtype.kind == b.dtype.kind == "U"
        assert (a.shape, a.tolist()) == (b.shape, b.tolist())


def run(mode, function, *trees):
    """Call `function`. The setting stays out of `jit`, where `stack` can't compare it."""

    def inner(*trees):
        return function(*(each | {"n": 3} for each in trees))

    return MODES[mode][1](inner)(*trees)


@each_mode
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_stack_unstack_and_concatenate(mode, axis):
    rows, whole = [row(n, mode) for n in range(SIZE)], batch(range(SIZE), axis, mode)
    assert_same(run(mode, lambda *rows: tree.stack(rows, axis), *rows), whole)
    for pair in zip(run(mode, lambda b: tree.unstack(b, axis), whole), rows, strict=True):
        assert_same(*pair)
    parts = [whole, batch([], axis, mode), batch([7], axis, mode)]
    joined = run(mode, lambda *parts: tree.concatenate(parts, axis), *parts)
    assert_same(joined, batch([0, 1, 2, 7], axis, mode))


@each_swept_mode
@given(indices, axes)
def test_take_and_put(mode, index, axis):
    check_take_and_put(mode, index, axis)


@pytest.mark.parametrize("mode", ["eager", "jit"])
@pytest.mark.parametrize(("index", "axis"), [(-2, 0), ([2, 0, -1], -1), (slice(1, 4), 1)])
def test_take_and_put_with_each_kind_of_index(mode, index, axis):
    check_take_and_put(mode, index, axis)


def check_take_and_put(mode, index, axis):
    picked = np.arange(SIZE)[index]
    new = 7 + np.arange(picked.size)
    each, one = list(range(SIZE)), list(range(SIZE))
    for position, number in zip(picked.flat, new, strict=True):
        each[position], one[position] = number, 7

    def work(whole, single, values):
        puts = (tree.put(whole, index, value, axis) for value in (single, values))
        return tree.take(whole, index, axis), *puts

    values = batch(new, axis, mode) if picked.ndim else row(7, mode)
    found = run(mode, work, batch(range(SIZE), axis, mode), row(7, mode), values)
    assert_same(found[0], batch(picked, axis, mode) if picked.ndim else row(picked, mode))
    assert_same(found[1], batch(one, axis, mode))
    assert_same(found[2], batch(each, axis, mode))


@each_swept_mode
@given(masks, masks, axes, st.permutations([0, 1, 2]), st.booleans())
def test_where_and_select(mode, first, second, axis, order, both_are_rows):
    check_where_and_select(mode, first, second, axis, order, both_are_rows)


@pytest.mark.parametrize("mode", ["eager", "jit"])
@pytest.mark.parametrize(("axis", "both_are_rows"), [(0, True), (1, False)])
def test_where_and_select_with_single_rows(mode, axis, both_are_rows):
    first, second = np.array([[True, False, False], [True, False, True]])
    check_where_and_select(mode, first, second, axis, [1, 0, 2], both_are_rows)


def check_where_and_select(mode, first, second, axis, order, both_are_rows):
    numbers = [[0, 1, 2], [7] * SIZE, [8] * SIZE if both_are_rows else [4, 5, 6]]
    trees = [batch(numbers[0], axis, mode), row(7, mode)]
    trees.append(row(8, mode) if both_are_rows else batch(numbers[2], axis, mode))

    def work(*trees):
        x, y, z = (trees[n] for n in order)
        given = list(map(jnp.asarray, (first, second)))
        chosen = tree.where(given[0], trees[1], trees[0], axis=axis)
        return chosen, tree.select(given, [x, y], z, axis=axis)

    found = run(mode, work, *trees)
    assert_same(found[0], batch([7 if first[n] else n for n in range(SIZE)], axis, mode))
    x, y, z = (numbers[n] for n in order)
    expected = [x[n] if first[n] else y[n] if second[n] else z[n] for n in range(SIZE)]
    assert_same(found[1], batch(expected, axis, mode))


@each_mode
@settings(max_examples=3)
@given(st.lists(st.sampled_from(P), min_size=SIZE, max_size=SIZE))
def test_lookup(mode, members):
    def work(first, default):
        return P(members).lookup({P.B: first}, default=default)

    expected = batch([1 if member is P.B else 2 for member in members], 0, mode)
    assert_same(run(mode, work, row(1, mode), row(2, mode)), expected)


@pytest.mark.parametrize("mode", ["eager", "jit"])
@settings(max_examples=4)
@given(axes, axes)
def test_filter_vmap(mode, source, target):
    def function(row):
        return row | {"others": [row["others"][0].T - row["n"]]}

    def expected(number):
        first, second = arrays(number, mode)
        return first, second.T - 3

    columns = zip(*map(expected, range(SIZE)), strict=True)
    mapped = lw.filter_vmap(function, source, target)
    found = run(mode, mapped, batch(range(SIZE), source, mode))
    assert_same(found, dressed([np.stack(column, target) for column in columns], mode))


@pytest.mark.parametrize("transform", [lambda f: f, lw.filter_jit])
def test_a_batched_unravel(transform):
    start = {"w": jnp.ones(2), "held": jnp.arange(3.0), "p": P.B, "n": 3, "unit": "m"}
    vector, structure = lw.ravel(start, free=lambda t: t["w"])
    vectors = jnp.arange(3.0)[:, None] * vector
    rows = transform(lambda vectors: tree.unstack(structure.unravel(vectors)))(vectors)
    assert tree.equal(rows, list(map(structure.unravel, vectors)))
    assert tree.take(structure.unravel(vectors), 1)["held"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "cls", [sparse.BCOO, pytest.param(sparse.BCSR, marks=pytest.mark.exhaustive)]
)
def test_sparse_matrices(cls):
    dense = np.arange(1, 13, dtype="f4").reshape(3, 2, 2)
    # Eagerly, each conversion would compile dozens of small programs.
    whole = S(jax.jit(lambda: cls.fromdense(dense, n_batch=1, nse=4))(), "s")
    densify = jax.jit(lambda s: s.x.todense())
    rows = tree.unstack(whole)
    assert densify(rows[1]).tolist() == dense[1].tolist()
    assert densify(tree.stack(rows)).tolist() == dense.tolist()
    assert densify(tree.take(whole, [2, 0])).tolist() == dense[[2, 0]].tolist()
    sums, same = lw.filter_vmap(lambda s: (densify(s).sum(0), s))(whole)
    assert (sums.tolist(), same.x.shape) == (dense.sum(1).tolist(), dense.shape)
    for wrong in (
        lambda: tree.take(rows[0], 0),
        lambda: tree.stack(rows, -1),
        lambda: lw.filter_vmap(lambda s: s)(rows[0]),
        lambda: lw.filter_vmap(lambda s: s, out_axes=1)(whole),
    ):
        with pytest.raises(ValueError, match=r"\.x.* sparse matrix without a batch axis"):
            wrong()


def test_a_scan_over_a_ref():
    total, _ = lw.lax.scan(lambda c, x: (c + x[...], None), 0, jax.new_ref(jnp.arange(3)))
    assert total == 3
