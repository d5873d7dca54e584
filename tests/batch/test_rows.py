"""`take`, `put` and `concatenate`, against the same work on a list of rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise import tree
from leafwise.testing import assert_equal
from tests.support import A, Lazy, P, S, counted

SIZE = 5


def row(number):
    return {
        "a": A(jnp.arange(2.0) + number, "s"),
        "p": P(number % 3),
        "k": jax.random.key(number),
        "f": len,
        "n": 3,
    }


def rows(numbers):
    return tree.stack(row(int(number)) for number in numbers)


@pytest.mark.parametrize("transform", [lambda f: f, lw.filter_jit])
def test_statics_enums_and_keys(transform):
    batch, index = rows(range(SIZE)), jnp.array([3, -1])
    assert_equal(transform(tree.take)(batch, jnp.array(1)), row(1))
    assert transform(tree.take)(batch, 1)["p"] is P.B
    assert_equal(transform(tree.take)(batch, index), rows([3, 4]))
    assert_equal(transform(tree.take)(batch, slice(1, 3)), rows([1, 2]))
    assert_equal(transform(tree.put)(batch, index, row(8)), rows([0, 1, 2, 8, 8]))
    assert_equal(transform(tree.put)(batch, index, rows([8, 9])), rows([0, 1, 2, 8, 9]))
    assert_equal(transform(tree.put)(batch, slice(2), row(8)), rows([8, 8, 2, 3, 4]))
    joined = transform(tree.concatenate)([rows([7]), tree.take(batch, []), rows([8, 9])])
    assert_equal(joined, rows([7, 8, 9]))


def test_an_index_with_several_axes():
    index = np.array([[0, 1], [4, 2]])
    taken = tree.take(rows(range(SIZE)), index)
    assert_equal(taken, tree.stack(map(rows, index)))
    assert_equal(tree.put(rows([9] * SIZE), index, taken), rows([0, 1, 2, 9, 4]))


@pytest.mark.parametrize("member", [P.B, Lazy.B])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, lw.filter_jit])
def test_numbers_and_single_enums_are_shared(member, transform):
    def shared(x):
        return {"x": x, "p": member, "dt": 0.5}

    batch, other = shared(jnp.arange(2.0)), {"x": 7.0, "p": type(member).A, "dt": 0.25}
    first, second = shared(0.0), shared(1.0)
    assert_equal(transform(tree.unstack)(batch), [first, second])
    assert_equal(transform(lambda b: tree.take(b, 1))(batch), second)
    assert_equal(transform(lambda b: tree.take(b, [1]))(batch), shared(jnp.ones(1)))
    written = transform(lambda b, v: tree.put(b, 0, v))(batch, other)
    assert_equal(written, tree.stack([other, second]))
    joined = transform(tree.concatenate)([batch, written])
    assert_equal(joined, tree.stack([first, second, other, second]))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, lw.filter_jit])
def test_a_batch_keeps_its_shared_numbers_through_a_round_trip(transform):
    def round_trips(batch):
        halves = [tree.take(batch, slice(1)), tree.take(batch, slice(1, 3))]
        return [tree.concatenate(halves), tree.put(batch, 1, tree.take(batch, 1))]

    batch = {"x": jnp.arange(3.0), "dt": S(0.5, "s"), "n": 3, "on": True}
    assert_equal(transform(round_trips)(batch), [batch, batch])


def test_a_setting_stays_shared_after_it_crossed_jit():
    batch = jax.jit(lambda b: b)(
        tree.stack([{"x": x, "n": 3, "on": True} for x in (1.0, 2.0)])
    )
    assert tree.take(batch, 1) == {"x": 2, "n": 3, "on": True}


def test_put_promotes_a_shared_number_and_casts_to_an_array():
    batch = {"x": jnp.zeros(2, jnp.bfloat16), "n": 1}
    result = tree.put(batch, 0, {"x": jnp.float32(1.5), "n": 2.5})
    assert_equal(result, {"x": jnp.array([1.5, 0], jnp.bfloat16), "n": jnp.array([2.5, 1])})


def test_vmap_and_grad():
    x = jnp.arange(6.0).reshape(2, 3)
    index = jnp.array([2, 0])
    assert jax.vmap(tree.take)(S(x, "s"), index).x.tolist() == [2, 3]
    written = jax.vmap(tree.put)(S(x, "s"), index, S(-jnp.ones(2), "s"))
    assert written.x.tolist() == [[0, 1, -1], [-1, 4, 5]]

    def loss(batch, value):
        both = tree.concatenate([tree.put(batch, 0, value), batch])
        return tree.take(both, [0, 0, 1, 4]).x.sum()

    by_batch, by_value = jax.grad(loss, (0, 1))(S(x[0], "s"), S(1.0, "s"))
    assert (by_batch.x.tolist(), by_value.x) == ([0, 2, 0], 2)


@pytest.mark.parametrize(
    "index",
    [5, -6, 2**70, np.int64(2**32), [0, 5], jnp.array(5), np.array([2**63], "u8"), [True]],
    ids=repr,
)
def test_a_concrete_index_outside_is_refused_also_under_jit(index):
    batch = S(jnp.ones(SIZE), "s")
    for action in (
        lambda b: tree.take(b, index),
        lambda b: tree.put(b, index, S(1.0, "s")),
    ):
        for each in (action, jax.jit(action)):
            with pytest.raises(IndexError, match=r"\.x has 5 rows"):
                each(batch)


def test_a_traced_index_outside_is_clamped_or_dropped():
    x = jnp.arange(3)
    assert jax.jit(tree.take)(x, 7) == 2
    assert jax.jit(tree.put)(x, 7, 9).tolist() == [0, 1, 2]


def test_a_narrow_index_counts_from_the_end_of_a_long_batch():
    for take in (tree.take, jax.jit(tree.take)):
        assert take(jnp.arange(300), jnp.int8(-1)) == 299


@pytest.mark.parametrize(
    "index", [1.0, True, (0, 1), None, "x", np.ones((2, 2), bool), P.A]
)
def test_other_indices_are_refused(index):
    with pytest.raises(TypeError, match="An index is"):
        tree.take(jnp.ones((2, 2)), index)


def test_traced_masks_and_slices_name_their_repair():
    with pytest.raises(TypeError, match=r"tree\.where"):
        jax.jit(lambda x: tree.take(x, x > 0))(jnp.ones(2))
    with pytest.raises(TypeError, match=r"jnp\.arange"):
        jax.jit(lambda x, n: tree.take(x, slice(n)))(jnp.ones(2), 1)


@pytest.mark.parametrize(
    ("leaf", "value", "error", "message"),
    [
        (jnp.ones((2, 3)), jnp.ones(2), ValueError, r"At \.x.*f32\[2\].*\(3,\)"),
        (jnp.ones(2, int), 0.5, TypeError, r"\.x is i32.*f32"),
        (jnp.ones(2), 1j, TypeError, r"\.x is f32.*c64"),
        (jnp.ones(2), jax.random.key(0), TypeError, r"\.x is f32.*key"),
        (jax.random.split(jax.random.key(0)), 0, TypeError, r"\.x is key"),
        (np.ones(2, int), 0.5, TypeError, r"\.x is i64.*f64"),
        (np.ones(2, "u1"), 300, ValueError, r"\.x holds an integer that u8"),
        (jnp.ones(2, "f2"), 1e6, ValueError, r"\.x holds a number that f16"),
        (jnp.ones(2, "u1"), 300, ValueError, r"\.x holds an integer that u8"),
        (jnp.ones(2, "u4"), jnp.int32(-1), ValueError, r"\.x holds an integer that u32"),
        (jnp.ones(2), "a", ValueError, r"At \.x, tree and value differ"),
        (jnp.ones(2), None, ValueError, r"(?s)same structure.*\.x"),
    ],
)
def test_put_errors(leaf, value, error, message):
    with pytest.raises(error, match=message):
        tree.put(S(leaf, "s"), 0, S(value, "s"))


@pytest.mark.parametrize(
    ("trees", "axis", "message"),
    [
        ([], 0, "nothing to concatenate"),
        ([S(jnp.ones(1), "a"), S(jnp.ones(1), "b")], 0, r"(?s)trees\[1\].*\.s"),
        ([S(jnp.ones(1), 1), S(jnp.ones(()), 1)], 0, r"trees\[1\]\.x .* no axis 0"),
        ([S(jnp.ones((1, 2)), 1), S(jnp.ones((1, 3)), 1)], 0, r"At \.x: .*f32\[1,3\]"),
        ([[jnp.ones(1), jnp.ones(2)], [jnp.ones(2), jnp.ones(1)]], 0, r"trees\[0\]\[1\]"),
        (
            [[jnp.ones((1, 2)), dt] for dt in (0.5, 1.0)],
            1,
            r"At \[1\]: a scalar can't get an axis 1",
        ),
    ],
)
def test_concatenate_errors(trees, axis, message):
    with pytest.raises(ValueError, match=message):
        tree.concatenate(trees, axis)


def test_a_ring_buffer_in_a_loop_traces_once():
    write, traces = counted(lambda buffer, at, new: tree.put(buffer, at % 3, new))
    buffer = tree.stack([S(P.A, "s")] * 3)
    for at, member in enumerate([P.B, P.C, P.B, P.C]):
        buffer = write(buffer, at, S(member, "s"))
    assert (buffer.x.tolist(), len(traces)) == ([P.C, P.C, P.B], 1)


def test_a_column_of_strings_is_split_unless_the_index_is_traced():
    batch = {"x": jnp.ones(2), "name": np.array(["a", "b"])}
    assert tree.take(batch, 1)["name"] == lw.filter_jit(tree.take)(batch, 1)["name"] == "b"
    renamed = tree.put(batch, 0, {"x": 1.0, "name": "longer"})
    assert (renamed["name"].tolist(), batch["name"][0]) == (["longer", "b"], "a")
    assert tree.stack(tree.unstack(batch))["name"].tolist() == ["a", "b"]
    assert tree.put(np.array([len, None]), 1, abs).tolist() == [len, abs]
    with pytest.raises(TypeError, match=r"\['name'\] holds values that JAX can't trace"):
        lw.filter_jit(tree.take)(batch, jnp.array(1))
    with pytest.raises(ValueError, match=r"At \['name'\]"):
        tree.put(batch, 0, {"x": 1.0, "name": 2.0})


@pytest.mark.parametrize("split", [tree.unstack, lambda batch: tree.take(batch, 0)])
@pytest.mark.parametrize("column", [np.ma.array([1, 2]), jax.ShapeDtypeStruct((2,), "f4")])
def test_other_kinds_of_arrays_are_refused(split, column):
    with pytest.raises(TypeError, match=r"\[1\] is a (masked array|ShapeDtypeStruct)"):
        split([jnp.ones(2), column])


def test_numpy_leaves_stay_exact_and_are_copied():
    times = 1700000001.0 + np.arange(3)
    assert type(row := tree.take(times, jnp.array(0))) is np.float64
    assert row == tree.unstack(times)[0] == tree.stack([row, jnp.float32(1)])[0] == times[0]
    assert tree.concatenate([times, jnp.ones(1)]).tolist() == [*times, 1]
    assert tree.put(times, 2, jnp.float32(1)).tolist() == [*times[:2], 1]
    assert not np.shares_memory(tree.take(times, slice(2)), times)
    assert not np.shares_memory(tree.unstack(times[None])[0], times)


def test_a_jax_batch_stays_one_if_nothing_is_lost():
    assert isinstance(tree.concatenate([np.array([1, np.nan]), jnp.ones(1)]), jax.Array)
    assert_equal(tree.put(jnp.ones(1), 0, np.float64(0.1)), jnp.array([0.1]))


@pytest.mark.parametrize("value", [2**40, 1e-50, 1e300])
def test_a_traced_index_refuses_numbers_that_jax_would_lose(value):
    with pytest.raises(ValueError, match=r"\[0\] holds a.* can't hold"):
        jax.jit(lambda at: tree.take([np.array([value])], at))(0)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_member_that_all_rows_keep_needs_no_inner_axis(transform):
    batch = {"x": jnp.ones((2, 3)), "p": P.B, "dt": np.float64(0.5)}
    again = transform(lambda b: tree.put(b, 0, tree.take(b, 1, 1), 1))(batch)
    assert (again["p"], again["dt"]) == (P.B, 0.5)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(jax.sharding.AxisType.Auto, marks=pytest.mark.exhaustive),
        jax.sharding.AxisType.Explicit,
    ],
)
def test_sharded_batches(kind):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(kind,))
    sharding = jax.NamedSharding(mesh, jax.P("x"))
    x = jax.device_put(jnp.arange(40), sharding)

    def work(x):
        written = tree.put(x, [1, 2], tree.take(x, slice(5, 7)))
        speeds = P(x % 3).lookup({P.B: np.full(2, 2.0)}, default=0.0)[:, 1]
        return written, tree.concatenate([x, written]), tree.unstack(x)[33], speeds

    with jax.set_mesh(mesh):
        results = [work(x), jax.jit(work)(x)]
    expected = [0, 5, 6, *range(3, 40)]
    for written, joined, last, speeds in [*results, work(x)]:
        assert (written.tolist(), joined.tolist()) == (expected, [*range(40), *expected])
        assert (last, speeds.tolist()[:3]) == (33, [0, 2, 0])
        assert written.sharding.is_equivalent_to(sharding, 1)


@pytest.mark.parametrize(
    "trip",
    [
        lambda batch: lw.pack(batch).unpack(),
        lambda batch: lw.ravel(batch)[1].unravel(lw.ravel(batch)[0]),
    ],
)
def test_a_shared_number_that_became_an_array_has_a_repair(trip):
    batch = trip({"x": jnp.arange(3.0), "dt": 0.5})
    with pytest.raises(ValueError, match=r"\['dt'\].*shared Python number.*\.item\(\)"):
        tree.take(batch, 1)
    assert tree.take(batch | {"dt": batch["dt"].item()}, 1) == {"x": 1, "dt": 0.5}


def test_the_tuple_of_nonzero_has_a_repair():
    x = jnp.arange(3.0)
    with pytest.raises(TypeError, match=r"jnp\.flatnonzero"):
        tree.take(x, np.nonzero(x))
    assert tree.take(x, np.flatnonzero(x)).tolist() == [1, 2]
