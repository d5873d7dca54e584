import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise import tree
from leafwise.testing import assert_equal
from tests.support import P, S

MASK = np.array([True, False])


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_mask_that_fits_rows_and_columns_needs_an_axis(transform):
    def choose(x, **axis):
        return transform(lambda x: tree.where(MASK, x, [0.0] * len(x), **axis))(x)[
            0
        ].tolist()

    square = jnp.ones((2, 2))
    for x in ([square], [square, jnp.ones(2), 1.0]):
        with pytest.raises(ValueError, match=r"of \[0\].*axis=0 .* rows.*axis=-1"):
            choose(x)
    assert choose([square], axis=0) == [[1, 1], [0, 0]]
    assert choose([square], axis=-1) == [[1, 0], [1, 0]]
    # These can be read in one way only.
    assert choose([square, jnp.ones((3, 2))]) == [[1, 0], [1, 0]]
    assert tree.where(MASK[:, None], square, 0.0).tolist() == [[1, 1], [0, 0]]
    assert tree.where(MASK[:1], square[:1], 0.0).tolist() == [[1, 1]]


def test_a_row_stands_for_every_row_under_a_mask_with_two_axes():
    mask, row = np.eye(2, dtype=bool), jnp.array([1.0, 2.0])
    chosen = tree.where(mask, row, jnp.zeros((2, 2, 2)), axis=1)
    assert_equal(chosen, row[:, None, None] * mask)


def test_strings_need_a_concrete_mask_unless_they_are_equal():
    names = np.array(["a", "b"])
    assert jax.jit(lambda m: tree.where(m, [names, 1], [names, 2])[1])(MASK).tolist() == [
        1,
        2,
    ]
    with pytest.raises(TypeError, match="a traced index or mask"):
        jax.jit(lambda mask: tree.where(mask, names, names[::-1]))(MASK)
    with pytest.raises(TypeError, match="must be a bool or an array"):
        tree.where("yes", 1, 2)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_axis_lines_the_mask_up_with_leading_axes(transform):
    keys = jax.random.split(jax.random.key(0), (2, 2))
    x = {"m": jnp.ones((2, 2)), "v": jnp.ones(2), "p": P.B, "k": keys[0]}
    y = {"m": jnp.zeros(2), "v": jnp.zeros(2), "p": P.A, "k": keys[1]}
    expected = {
        "m": jnp.array([[1.0, 1], [0, 0]]),
        "v": jnp.array([1.0, 0]),
        "p": P(jnp.array([1, 0])),
        "k": jnp.stack([keys[0, 0], keys[1, 1]]),
    }
    assert_equal(transform(lambda x, y: tree.where(MASK, x, y, axis=0))(x, y), expected)


@pytest.mark.parametrize("axis", [1, -2])
def test_other_axes(axis):
    result = tree.where(MASK, jnp.ones((1, 2, 3)), jnp.zeros((1, 2, 3)), axis=axis)
    assert result[0, :, 0].tolist() == [1, 0]


def test_equal_leaves_that_are_no_arrays_pass_through():
    result = tree.where(MASK, ["a", len, 3, 1.0], ["a", len, 3, 2.0])
    assert result[:3] == ["a", len, 3]
    assert result[3].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("x", "y", "axis", "message"),
    [
        ({"k": "a"}, {"k": "b"}, None, r"\['k'\], x and y differ: 'a' != 'b'"),
        ({"k": np.ones(2)}, {"k": "b"}, None, r"\['k'\]"),
        ([S(1.0, "a")], [S(1.0, "b")], None, r"\[0\]\.s: static value differs"),
        ({"k": 1}, {"j": 1}, None, r"\['k'\]: structure"),
        ({"k": np.ones((2, 3))}, {"k": np.ones((2, 3))}, None, r"\['k'\].*axis=0"),
        ({"k": np.ones(2)}, {"k": np.ones(3)}, None, r"At \['k'\]"),
        ({"k": np.ones(2)}, {"k": np.ones(2)}, 1, r"\['k'\].*no room"),
    ],
)
def test_a_mismatch_names_its_path(x, y, axis, message):
    with pytest.raises(ValueError, match=message):
        tree.where(MASK, x, y, axis=axis)


def test_select_takes_the_first_that_holds():
    x = jnp.arange(3)
    assert tree.select([x < 1, x < 2], [S(1, "s"), S(2, "s")], S(3, "s")).x.tolist() == [
        1,
        2,
        3,
    ]
    assert tree.select([], [], S(3, "s")) == S(3, "s")
    with pytest.raises(ValueError, match="one choice for each"):
        tree.select([x < 1], [], 0)


def test_many_leaves_keep_their_order():
    result = tree.where(False, [np.zeros(())] * 600, list(np.arange(600.0)))
    assert list(map(int, result)) == list(range(600))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, lw.filter_jit])
@pytest.mark.parametrize("same", [{"c": 2.0}, [1j], S(2, "s"), 2, P.A])
def test_equal_numbers_get_the_shape_of_the_mask(transform, same):
    assert_equal(transform(tree.where)(MASK, same, same), tree.stack([same, same]))


def test_a_scalar_mask_leaves_equal_numbers_as_they_are():
    assert type(tree.where(jnp.array(True), [0.1], [0.1])[0]) is float


def test_a_wide_integer_in_a_mask_is_true():
    assert tree.where(np.array([2**32, 0]), 1, 2).tolist() == [1, 2]


def test_a_python_int_is_checked_unless_it_is_traced():
    def reset(value):
        return tree.where(MASK, S(value, "s"), S(jnp.array([5, 6], "u1"), "s"), axis=0).x

    assert_equal(jax.jit(reset)(0), jnp.array([0, 6], "u1"))
    assert jax.jit(reset)(300).tolist() == [44, 6]
    for checked in (reset, lw.filter_jit(reset), lambda n: jax.jit(lambda: reset(n))()):
        with pytest.raises(ValueError, match=r"\.x holds an integer that u8"):
            checked(300)


def single(sign):
    return {"mass": jnp.float32(sign), "pos": sign * jnp.array([1.0, 2.0])}


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_two_single_trees_are_refused(transform):
    choose = transform(lambda x, y: tree.where(MASK, x, y, axis=0))
    with pytest.raises(ValueError, match=r"\['mass'\] has no .*\['pos'\].*tree.stack"):
        choose(single(1), single(-1))
    with pytest.raises(ValueError, match=r"\['pos'\].*single rows.*tree.stack"):
        choose({"pos": jnp.ones(3)}, {"pos": jnp.zeros(3)})
    repaired = choose(tree.stack([single(1)] * 2), single(-1))
    assert_equal(repaired, tree.stack([single(1), single(-1)]))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_shared_leaves_and_trees_of_scalars_are_accepted(transform):
    choose = transform(lambda x, y: tree.where(MASK, x, y, axis=0))
    x, y = [jnp.ones(2), 0.5, True, P.A], [jnp.zeros(2), 1.0, False, P.B]
    assert choose(x, y)[1].tolist() == [0.5, 1]
    assert choose([jnp.float32(1)], [jnp.float32(2)])[0].tolist() == [1, 2]
