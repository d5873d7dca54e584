import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise import tree
from leafwise.testing import assert_equal
from tests.support import A, P, S


def member(number):
    return {
        "a": A(jnp.full(2, number), "s"),
        "p": P(number),
        "k": jax.random.key(number),
        "f": len,
        "n": 0.5,
    }


def test_round_trip():
    members = list(map(member, range(3)))
    batch = tree.stack(members)
    assert batch["p"].tolist() == list(P)
    assert batch["n"].shape == (3,)
    assert_equal(tree.unstack(batch), members)
    assert tree.unstack(batch)[1]["p"] is P.B


def test_equal_ints_and_bools_stay_unless_they_are_data_fields():
    batch = tree.stack([{"flag": True, "n": 3, "i": i, "s": S(0, "s")} for i in range(2)])
    assert (batch["flag"], batch["n"], batch["i"].shape, batch["s"].x.shape) == (
        True,
        3,
        (2,),
        (2,),
    )


def test_arrays_of_other_kinds_are_refused():
    with pytest.raises(TypeError, match=r"\.x is a ShapeDtypeStruct"):
        tree.stack([S(jax.ShapeDtypeStruct((), "f4"), 1)] * 2)


def test_axis_under_jit():
    members = [S(jnp.full(2, float(number)), "s") for number in range(3)]
    batch = jax.jit(lambda members: tree.stack(members, axis=-1))(members)
    assert batch.x.shape == (2, 3)
    assert jax.jit(lambda batch: tree.unstack(batch, axis=1))(batch) == members


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([], "nothing to stack"),
        ([S(jax.random.key(0), 1), S(np.float64(0.1), 1)], r"At \.x"),
        ([S(1e-50, 1)] * 2, r"\.x holds a number"),
        ([S(2**70, 1), S(1, 1)], r"\.x holds an integer"),
        ([S(1, "a"), S(1, "a"), S(1, "b")], r"(?s)trees\[2\].*\.s"),
        ([S(jnp.ones(1), 1), S(jnp.ones(2), 1)], r"At \.x: .*f32\[1\].*f32\[2\]"),
    ],
)
def test_stack_errors(members, message):
    with pytest.raises(ValueError, match=message):
        tree.stack(members)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (["a"], "no array"),
        ([jnp.ones(2), jnp.ones(())], r"\[1\].*no axis"),
        ([jnp.ones(2), jnp.ones(3)], r"\[1\] is f32\[3\]"),
    ],
)
def test_unstack_errors(batch, message):
    with pytest.raises(ValueError, match=message):
        tree.unstack(batch)


@pytest.mark.parametrize("count", [0, 1, 67])
@pytest.mark.parametrize("axis", [0, -1])
def test_unstack_gives_each_row_once(count, axis):
    x = np.arange(2 * count).reshape(count, 2)
    found = tree.unstack(S(jax.device_put(np.moveaxis(x, 0, axis)), "s"), axis)
    assert [row.x.tolist() for row in found] == x.tolist()
    assert all(isinstance(row.x, jax.Array) for row in found)


def test_many_rows_of_keys_and_enums():
    keys, numbers = jax.random.split(jax.random.key(0), 33), np.arange(33) % 3
    rows = tree.unstack([keys, P(numbers)])
    assert [member for _, member in rows] == list(map(P, numbers.tolist()))
    assert_equal(rows[-1][0], keys[-1])
    assert_equal(
        jax.jit(lambda batch: tree.unstack(batch)[-2])([keys, P(numbers)]), rows[-2]
    )


def test_many_rows_under_transforms():
    def product(x):
        rows = tree.unstack(x)
        return rows[1] * rows[-1]

    x = np.arange(66, dtype="f4").reshape(2, 33)
    expected = np.zeros_like(x)
    expected[:, [1, -1]] = x[:, [-1, 1]]
    assert_equal(jax.jit(jax.vmap(jax.grad(product)))(x), expected)
    assert jax.jit(jax.hessian(product))(x[0])[1].tolist() == [0] * 32 + [1]


def test_unstack_compiles_one_small_program_for_many_rows(caplog):
    x = np.ones((1001, 3, 1), "i2")
    with jax.log_compiles():
        tree.unstack([jax.device_put(x), jax.device_put(x)])
    assert sum(record.message.startswith("Compiling") for record in caplog.records) == 1


def test_unstack_of_an_unraveled_batch_with_a_held_enum():
    vector, structure = lw.ravel({"w": jnp.ones(2), "p": P.B, "n": 3, "unit": "m"})
    vectors = jnp.stack([vector, 2 * vector])
    expected = list(map(structure.unravel, vectors))
    assert_equal(tree.unstack(structure.unravel(vectors)), expected)
    jitted = lw.filter_jit(lambda vectors: tree.unstack(structure.unravel(vectors)))
    assert_equal(jitted(vectors), expected)


def test_a_single_key_is_never_repeated():
    with pytest.raises(ValueError, match=r"\['k'\] is key.*no axis"):
        tree.unstack({"x": jnp.ones(2), "k": jax.random.key(0)})


class Settings:
    def __init__(self, dt):
        self.unit, self.dt = "s", dt


@pytest.mark.parametrize("hold", [lambda settings: S(1.0, settings), lambda x: {"s": x}])
def test_plain_objects_that_differ_get_the_cause_and_the_repair(hold):
    with pytest.raises(ValueError, match=r"two Settings objects.* one object .* frozen"):
        tree.stack([hold(Settings(1)), hold(Settings(1))])
    frozen = dataclasses.make_dataclass("Frozen", ["dt"], frozen=True)
    for repaired in ([Settings(1)] * 2, [frozen(1), frozen(1)]):
        assert tree.stack([hold(each), 0.5] for each in repaired)[1].tolist() == [0.5] * 2
    with pytest.raises(ValueError, match=r"(?s)Settings\.dt is 1 != 2.*in a data field"):
        tree.stack([hold(Settings(1)), hold(Settings(2))])


def test_a_bare_int_is_no_setting():
    assert tree.stack([1, 1]).tolist() == [1, 1]


def test_many_trees_are_joined_by_a_few_short_programs(caplog):
    rows = list(jax.device_put([np.full((1, 7), n, "i2") for n in range(1000)]))
    with jax.log_compiles():
        batch = tree.stack(rows, 1)
    programs = [r.message for r in caplog.records if r.message.startswith("Compiling")]
    assert 0 < sum(program.count("int16") for program in programs) < 200
    assert np.asarray(batch)[0, :, 0].tolist() == list(range(1000))
    assert tree.stack([1] * 70 + [0.5, 1e-50]).tolist() == [1] * 70 + [0.5, 0]


JOINS = [
    lambda a, b: tree.stack([S(a, 1), S(b, 1)]),
    lambda a, b: tree.concatenate([S(a[None], 1), tree.stack([S(b, 1)])]),
    lambda a, b: tree.where(np.array([True, False]), S(a, 1), S(b, 1)),
    lambda a, b: P(np.arange(2)).lookup({P.A: S(a, 1)}, default=S(b, 1)),
]


@pytest.mark.parametrize("join", JOINS)
def test_promotion_keeps_integers_or_is_refused(join):
    assert join(jnp.uint32(7), jnp.int32(-1)).x.tolist() == [7, -1]
    assert join(np.uint32(2**32 - 1), np.int32(-1)).x.tolist() == [2**32 - 1, -1]
    for a, b, dtype in [
        (jnp.uint32(2**32 - 1), jnp.int32(1), "i32"),
        (jnp.uint8(1), 300, "u8"),
        (np.uint8(1), 300, "u8"),
        (jnp.int32(2**24 + 1), jnp.float32(1), "f32"),
        (np.int64(2**53 + 1), np.float64(1), "f64"),
    ]:
        with pytest.raises(ValueError, match=rf"\.x holds an integer that {dtype}"):
            join(a, b)
    with pytest.raises(TypeError, match=r"\.x mixes u32 with a signed"):
        jax.jit(lambda a, b: join(a, b))(jnp.uint32(2**32 - 1), jnp.int32(1))
    with jax.enable_x64(True):
        assert join(jnp.uint32(2**32 - 1), jnp.int32(1)).x.tolist() == [2**32 - 1, 1]


def test_a_python_int_that_is_too_large_is_named():
    with pytest.raises(ValueError, match=r"\['n'\] holds an integer .* x64"):
        tree.stack([{"n": 2**40}, {"n": 2**41}])


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, lw.filter_jit])
@pytest.mark.parametrize("axis", [1, -2])
def test_an_inner_axis_leaves_equal_numbers_shared(transform, axis):
    batch = {"x": jnp.arange(6.0).reshape(3, 2), "n": 4, "dt": 0.5, "s": S(2, "s")}
    both = transform(lambda batch: tree.stack([batch, batch], axis))(batch)
    assert (both["x"].shape, both["n"], both["dt"], both["s"].x) == ((3, 2, 2), 4, 0.5, 2)
    assert_equal(tree.take(both, 1, axis)["x"], batch["x"])


def test_a_scalar_that_would_need_an_inner_axis_is_refused():
    a, b = ({"x": jnp.zeros(3), "dt": dt} for dt in (0.5, 1.0))
    for stack in (tree.stack, jax.jit(tree.stack, static_argnums=1)):
        with pytest.raises(ValueError, match=r"\['dt'\]: a scalar can't .* Broadcast it"):
            stack([a, b], 1)
    with pytest.raises(ValueError, match="a scalar can't get an axis 1"):
        tree.stack([1.0, 1.0], 1)
