import dataclasses

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise import tree
from leafwise.testing import assert_equal, check_pytree
from tests.support import COPIERS, A, Layer, Model, P, S, counted, model


def mixed():
    return {
        "f": jnp.arange(6.0).reshape(2, 3).T,
        "h": jnp.ones(2, jnp.bfloat16),
        "i": jnp.array([-3, 7]),
        "b": jnp.array([True, False]),
        "n": np.arange(4, dtype="f4").reshape(2, 2).T,
        "py": 0.5,
        "empty": jnp.zeros((0, 2)),
        "kept": ["text", 3, True, len, P.C, jax.random.key(1), None],
        "auto": A(1.5, [jnp.ones(1), "relu"]),
    }


def committed(tree):
    return jax.tree.map(
        lambda x: jax.device_put(x, jax.devices()[1]) if isinstance(x, jax.Array) else x,
        tree,
    )


class TestRoundTrip:
    @pytest.mark.parametrize("place", [lambda x: x, committed], ids=["host", "device"])
    @pytest.mark.parametrize("extra", [None, 1 + 2j])
    def test_every_leaf_comes_back_in_its_own_dtype(self, place, extra):
        original = place([mixed(), extra])
        vector, structure = lw.ravel(original)
        assert (vector.size, vector.dtype) == (structure.size, structure.dtype)
        assert structure.size == 19 + (extra is not None)
        assert_equal(structure.unravel(vector), original)
        assert_equal(lw.filter_jit(structure.unravel)(vector), original)
        assert isinstance(structure.unravel(vector)[0]["py"], jax.Array)

    def test_the_order_is_that_of_the_leaves_in_c_order(self):
        for leaves in (
            [np.arange(4.0).reshape(2, 2).T, 9.0],
            [jnp.arange(4.0).reshape(2, 2).T, jnp.float32(9)],
        ):
            assert lw.ravel(leaves)[0].tolist() == [0, 2, 1, 3, 9]
            assert jax.jit(lambda x: lw.ravel(x)[0])(leaves).tolist() == [0, 2, 1, 3, 9]

    @pytest.mark.parametrize(
        "convert",
        [np.asarray, list, tuple, lambda v: np.asarray(v, "f8"), lambda v: v.tolist()],
    )
    def test_any_array_like(self, convert):
        vector, structure = lw.ravel(model())
        assert structure.unravel(convert(vector)) == model()

    def test_the_tree_does_not_alias_a_numpy_vector(self):
        structure = lw.ravel(jnp.zeros(4096))[1]
        for _ in range(16):  # Only an aligned vector would be adopted.
            vector = np.zeros(4096, "f4")
            result = structure.unravel(vector).block_until_ready()
            vector += 1
            assert result.sum() == 0

    @pytest.mark.parametrize("original", [{}, None, {"a": "text", "n": 3}, P.B, "text"])
    def test_nothing_to_ravel(self, original):
        vector, structure = lw.ravel(original)
        assert vector.shape == (0,)
        assert structure.unravel(vector) == original

    def test_a_trace_rounds_integers_to_nearest_and_the_rest_stays(self):
        structure = lw.ravel([jnp.zeros(2, int), jnp.zeros(1, bool), 0.0, P.B])[1]
        result = jax.jit(structure.unravel)(np.array([1.9999, -0.6, 0.2, 0.25]))
        assert_equal(result, [jnp.array([2, -1]), jnp.array([False]), 0.25, P.B])

    @pytest.mark.parametrize("other", [[], [0.0]])
    def test_a_float64_vector_keeps_the_digits_of_integers(self, other):
        structure = lw.ravel([jnp.zeros(2, int), *other])[1]
        vector = np.array([2**30 + 1.0, -3, *other])
        assert structure.unravel(vector)[0].tolist() == [2**30 + 1, -3]
        assert structure.unravel(vector[None])[0].tolist() == [[2**30 + 1, -3]]

    def test_a_list_of_vectors_is_a_batch_and_a_matching_list_is_the_tree(self):
        structure = lw.ravel([jnp.ones(2), jnp.ones(2)])[1]
        assert structure.unravel([np.ones(4), np.ones(4)])[0].shape == (2, 2)
        assert structure.unravel([np.ones(2), np.ones(2)])[0].shape == (2,)

    def test_dtype_gives_all_leaves_one_dtype(self):
        structure = lw.ravel([jnp.zeros((), int), 0.0])[1]
        assert_equal(
            structure.unravel([1.5, 2.5], dtype=jnp.float16),
            [jnp.float16(1.5), jnp.float16(2.5)],
        )

    def test_precision_in_x64(self, x64):
        vector, structure = lw.ravel([0.1, np.float32(1), np.int64(2**53)])
        assert vector.dtype == np.float64
        assert_equal(
            structure.unravel(vector), [np.float64(0.1), np.float32(1), np.int64(2**53)]
        )

    def test_many_leaves(self):
        leaves = [np.full(index % 3, index, "f4") for index in range(1100)]
        vector, structure = lw.ravel(leaves)
        assert_equal(structure.unravel(vector), leaves)

    def test_many_leaves_in_a_batch_and_from_inside_jit(self):
        leaves = [np.full(index % 3, index, "f4") for index in range(50)]
        vector, structure = lw.ravel(leaves)
        assert_equal(jax.jit(lambda: structure.unravel(vector))(), leaves)
        assert_equal(structure.unravel(np.stack([vector] * 2)), tree.stack([leaves] * 2))

    def test_a_large_leaf(self):
        original = [jnp.arange(2_000_000.0).reshape(2, -1), np.arange(3, dtype="i4")]
        vector, structure = lw.ravel(original)
        assert_equal(structure.unravel(np.asarray(vector)), original)
        wide = np.asarray(vector[:-3], "f8")
        assert_equal(lw.ravel(original[0])[1].unravel(wide), original[0])

    def test_each_method_accepts_its_target_form(self):
        vector, structure = lw.ravel(model())
        assert structure.ravel(vector).tolist() == vector.tolist()
        assert structure.unravel(model()) == model()
        vector, structure = lw.ravel(jnp.ones((2, 3)))
        assert structure.is_leaf
        assert (
            structure.unravel(jnp.ones((2, 3))).shape
            == structure.unravel(vector).shape
            == (2, 3)
        )
        assert (
            structure.ravel(jnp.ones((2, 3))).shape == structure.ravel(vector).shape == (6,)
        )


class TestRefusals:
    @pytest.mark.parametrize(
        ("integer", "other"),
        [
            (np.int32(16777217), np.float32(1)),
            (np.int32(70000), np.float16(1)),
            (np.int32(2**31 - 1), np.float32(1)),
            (np.uint32(2**32 - 1), np.int32(1)),
        ],
    )
    @pytest.mark.parametrize(
        "convert", [np.asarray, jnp.asarray, lambda x: committed(jnp.asarray(x))]
    )
    def test_an_integer_that_would_not_come_back(self, integer, other, convert):
        with pytest.raises(ValueError, match=r"\['n'\] holds an integer"):
            lw.ravel({"n": convert(integer), "x": other})

    @pytest.mark.parametrize(
        "convert", [list, jnp.array, np.atleast_2d, lambda x: committed(jnp.array(x))]
    )
    @pytest.mark.parametrize(
        ("dtype", "number"),
        [("i4", 2.6), ("i4", np.nan), ("i4", 1e30), ("u1", -1.0), ("?", 0.5)],
    )
    def test_a_number_that_an_integer_leaf_can_not_hold(self, dtype, number, convert):
        structure = lw.ravel({"a": 0.5, "n": np.ones(1, dtype)})[1]
        with pytest.raises(ValueError, match=r"\['n'\] is .*can't hold.*2\.0.*free="):
            structure.unravel(convert([0.5, number]))
        assert structure.unravel(convert([0.5, 0.0]))["n"].item() == 0
        assert structure.unravel(convert([0.5, 2.6]), dtype=int)["n"].item() == 3

    def test_an_object_that_is_no_pytree(self):
        plain = dataclasses.make_dataclass("Plain", ["k"])(jnp.ones(2))
        with pytest.raises(TypeError, match=r"Plain is not a pytree.*leafwise\.frozen"):
            lw.ravel(plain)

    def test_a_wide_numpy_integer(self):
        with pytest.raises(ValueError, match=r"\[0\] holds an integer"):
            lw.ravel([np.array([2**40])])

    @pytest.mark.parametrize(
        ("given", "message"),
        [
            (
                {"a": np.ones(3), "b": np.ones(2), "s": 1},
                r"\['a'\] was raveled as f64\[2\]",
            ),
            ({"a": np.ones(2), "b": np.ones(3), "s": True}, r"\['s'\] was raveled as 1"),
            ({"a": np.ones(2, complex), "b": np.ones(3), "s": 1}, r"\['a'\]"),
            ({"a": np.ones(2), "s": 1}, r"\['b'\]: structure"),
        ],
    )
    def test_a_tree_of_another_form(self, given, message):
        structure = lw.ravel({"a": np.ones(2), "b": np.ones(3), "s": 1})[1]
        with pytest.raises(ValueError, match=message):
            structure.ravel(given)

    def test_floats_for_a_vector_of_integers(self):
        with pytest.raises(ValueError, match=r"\[0\] was raveled as i32"):
            lw.ravel([jnp.ones(1, int)])[1].ravel([jnp.array([2.7])])

    def test_other_statics(self):
        with pytest.raises(ValueError, match=r"\.s: static value differs"):
            lw.ravel(S(1.0, "a"))[1].ravel(S(1.0, "b"))

    def test_a_wrong_length(self):
        with pytest.raises(ValueError, match=r"length 2, got f64\[3\]"):
            lw.ravel([1.0, 2.0])[1].unravel([1.0, 2.0, 3.0])

    def test_a_complex_vector_for_real_leaves(self):
        with pytest.raises(TypeError, match="real"):
            lw.ravel([1.0])[1].unravel(np.array([1j]))

    def test_a_masked_array(self):
        with pytest.raises(TypeError, match=r"\[0\] is a masked array"):
            lw.ravel([np.ma.array([1.0], mask=[True])])


class TestTransformations:
    def test_derivatives(self):
        vector, structure = lw.ravel({"a": jnp.array([1.0, 2.0]), "b": 3.0, "s": "text"})

        def loss(vector):
            params = structure.unravel(vector)
            return jnp.sum(params["a"] ** 2) * params["b"]

        assert jax.grad(loss)(vector).tolist() == [6, 12, 5]
        assert jax.jvp(loss, (vector,), (jnp.ones(3),))[1] == 23
        assert jax.jit(jax.hessian(loss))(vector).tolist() == [
            [6, 0, 2],
            [0, 6, 4],
            [2, 4, 0],
        ]
        assert jax.vmap(loss)(jnp.stack([vector, 2 * vector])).tolist() == [15, 120]
        assert jax.grad(lambda x: lw.ravel([x, 2 * x])[0].sum())(1.0) == 3

    def test_the_gradient_does_work_linear_in_the_leaves(self):
        def elements(count):
            vector, structure = lw.ravel([np.ones(2, "f4")] * count)
            gradient = jax.grad(lambda v: sum(jnp.sum(x * x) for x in structure.unravel(v)))
            return produced(jax.make_jaxpr(gradient)(vector).jaxpr)

        def produced(jaxpr):
            inner = sum(map(produced, jax.extend.core.subjaxprs(jaxpr)))
            return inner + sum(out.aval.size for eqn in jaxpr.eqns for out in eqn.outvars)

        assert elements(120) < 4.4 * elements(30)

    def test_a_gradient_of_integers_ravels_as_zeros(self):
        params = [jnp.ones(1), jnp.ones(1, int)]
        gradient = jax.grad(lambda p: p[0].sum(), allow_int=True)(params)
        assert lw.ravel(params)[1].ravel(gradient).tolist() == [1, 0]

    def test_the_structure_crosses_jit_without_a_retrace(self):
        function, traces = counted(
            lambda vector, structure: structure.unravel(vector).scale
        )
        assert [
            function(*lw.ravel(lw.replace(model(), scale=jnp.float32(s)))) for s in (1, 5)
        ] == [1, 5]
        assert len(traces) == 1
        assert jax.jit(lw.ravel)(model())[1] == lw.ravel(model())[1]
        check_pytree(lw.ravel(mixed())[1])

    def test_as_a_static_argument_it_is_never_stale(self):
        function = jax.jit(
            lambda vector, structure: structure.unravel(vector).scale, static_argnums=1
        )
        assert [
            function(*lw.ravel(lw.replace(model(), scale=jnp.float32(s)))) for s in (1, 5)
        ] == [1, 5]

    @pytest.mark.parametrize("copier", COPIERS)
    def test_copies(self, copier):
        vector, structure = lw.ravel([mixed(), model()])
        assert copier(structure) == structure
        assert hash(copier(structure)) == hash(structure)
        assert_equal(copier(structure).unravel(vector), [mixed(), model()])

    @pytest.mark.parametrize(
        "transform", [lambda f: f, lw.filter_jit], ids=["eager", "jit"]
    )
    def test_a_batch_is_the_stack_of_its_rows(self, transform):
        held = [
            jnp.arange(3.0),
            np.arange(3, dtype="i4"),
            0.5,
            P.B,
            jax.random.key(0),
            7,
            "s",
        ]
        structure = lw.ravel([jnp.zeros(2), held], free=lambda m: m[0])[1]
        vectors = np.arange(12, dtype="f4").reshape(2, 3, 2)
        rows = [[structure.unravel(vector) for vector in each] for each in vectors]
        batch = transform(structure.unravel)(vectors)
        assert_equal(batch, tree.stack(map(tree.stack, rows)))
        assert_equal(tree.take(transform(structure.unravel)(vectors[0]), 1), rows[0][1])

    def test_python_ints_and_bools_stay_out_inside_jit_too(self):
        state = {"x": jnp.array([3.0, 4.0]), "steps": 100, "done": False}
        vector, structure = jax.jit(lw.ravel)(state)
        assert vector.tolist() == lw.ravel(state)[0].tolist() == [3, 4]
        assert lw.ravel(jax.jit(lambda s: s)(state))[0].tolist() == [3, 4]
        assert structure.unravel(vector)["steps"] == 100


class TestPrecision:
    def test_numpy_doubles_come_back_exactly(self):
        original = [np.array([1700000001.0, 1e-50]), np.float64(0.1), np.array([0.1j])]
        vector, structure = lw.ravel([original, jnp.ones(2), np.array([2**30 + 1])])
        doubles, single, integer = structure.unravel(vector)
        for found, expected in zip(doubles, original, strict=True):
            assert type(found) is type(expected)
            np.testing.assert_array_equal(found, expected, strict=True)
        assert (single.dtype, integer.tolist()) == (jnp.float32, [2**30 + 1])
        assert isinstance(single, jax.Array)

    def test_the_doubles_are_a_copy_and_a_trace_rounds_them(self):
        vector, structure = lw.ravel({"t": np.array([0.1, 0.2])})
        found = structure.unravel(vector)["t"]
        vector += 1
        assert found.tolist() == [0.1, 0.2]
        assert (
            structure.ravel({"t": found}).tolist()
            == structure.ravel(found).tolist()
            == [0.1, 0.2]
        )
        assert jax.jit(structure.unravel)(vector)["t"].dtype == jnp.float32
        assert jax.jit(structure.ravel)({"t": found}).dtype == jnp.float32

    @pytest.mark.parametrize("join", [lw.ravel, lw.pack])
    @pytest.mark.parametrize("value", [1e-50, 1e50])
    def test_a_python_float_that_float32_can_not_hold(self, join, value):
        for others in ([], [np.ones(2)]):
            with pytest.raises(ValueError, match=r"\[0\] holds a number that f32"):
                join([value, *others])

    @pytest.mark.parametrize("join", [lw.ravel, lw.pack])
    def test_shapes_without_values(self, join):
        with pytest.raises(TypeError, match=r"\.layers\[0\]\.w is a ShapeDtypeStruct"):
            join(jax.eval_shape(model))


class TestChoosing:
    def test_names_slices_and_bounds(self):
        structure = lw.ravel(Model([Layer(np.ones((1, 2)))]))[1]
        assert structure.names == [
            ".layers[0].w[0,0]",
            ".layers[0].w[0,1]",
            ".layers[0].b",
            ".rate",
        ]
        assert structure.slices == {
            ".layers[0].w": slice(0, 2),
            ".layers[0].b": slice(2, 3),
            ".rate": slice(3, 4),
        }
        low, high = structure.bounds()
        assert (low.tolist(), high.tolist()) == ([-np.inf] * 3 + [0], [np.inf] * 3 + [10])

    def test_the_recorded_layout_has_an_entry_per_leaf(self):
        original = [np.ones((2, 3)), "text", 0.5, None, np.ones(4), P.A, np.ones(2)]
        structure = lw.ravel(original, free=lambda m: (m[0], m[2], m[6]))[1]
        assert structure.treedef == jax.tree.structure([0, 0, 0, None, 0, 0, 0])
        assert structure.shapes == ((2, 3), None, (), None, None, (2,))
        assert structure.offsets == (6, 6, 7, 7, 7, 9)

    def test_a_setting_covers_the_subtree(self):
        @lw.frozen
        class Outer:
            fixed: object = lw.array(trainable=False)
            limited: object = lw.array(bounds=(-1, 5))

        structure = lw.ravel(Outer(model(), Model([1.0])))[1]
        assert structure.names == [".limited.layers[0]", ".limited.rate"]
        assert [side.tolist() for side in structure.bounds()] == [[-1, 0], [5, 5]]

    @pytest.mark.parametrize(
        ("free", "expected"),
        [
            (lambda m: (m.rate, m.layers[-1]), [".layers[1].w", ".layers[1].b", ".rate"]),
            (lambda m: [layer.b for layer in m.layers], [".layers[0].b", ".layers[1].b"]),
            (lambda m: m.scale, [".scale"]),
            (Model([False, Layer(True, False)], True, False), [".layers[1].w", ".rate"]),
            ({"layers": False, "rate": False, "scale": True}, [".scale"]),
            (tree.mask(model(), lambda m: m.rate), [".rate"]),
            (False, []),
        ],
    )
    def test_free(self, free, expected):
        vector, structure = lw.ravel(model(), free=free)
        assert list(structure.slices) == expected
        assert structure.unravel(vector) == model()

    def test_selecting_a_parent_leaves_its_fixed_fields_out(self):
        assert "[0].scale" not in lw.ravel([model()], free=lambda m: m[0])[1].slices

    def test_selectors_go_by_path_not_by_identity(self):
        same = jnp.ones(2)
        assert list(lw.ravel([same, same], free=lambda m: m[1])[1].slices) == ["[1]"]

    def test_what_is_left_out_comes_back_as_it_was(self):
        held = np.ones(2)
        vector, structure = lw.ravel([1.0, held, 2.5], free=lambda m: m[0])
        result = structure.unravel(vector)
        assert result[1] is held
        assert type(result[2]) is float

    def test_like(self):
        vector, structure = lw.ravel([model(), P.A, 1])
        result = structure.unravel(
            vector, like=[lw.replace(model(), scale=7.0, rate=3.0), P.C, 2]
        )
        assert (result[0].scale, result[0].rate, result[1], result[2]) == (7, 1, P.C, 2)

    def test_a_static_field_can_not_be_free(self):
        with pytest.raises(ValueError, match=r"\.name is static"):
            lw.ravel(model(), free=lambda m: m.name)


@pytest.mark.parametrize("dtype", [">f4", ">f8", "<f4"])
def test_unravel_takes_a_vector_in_any_byte_order(dtype):
    _, structure = lw.ravel({"count": jnp.arange(2), "w": jnp.zeros(1)})
    found = structure.unravel(np.array([3, 4, 0.5], dtype))
    assert (found["count"].tolist(), found["w"].tolist()) == ([3, 4], [0.5])


class TestLeavesOutsideTheVector:
    @pytest.mark.parametrize("transform", [lambda f: f, lw.filter_jit])
    @pytest.mark.parametrize(
        "make", [lambda: jax.random.key(0), lambda: [3, True, "relu", jnp.tanh, P.B, None]]
    )
    def test_a_gradient_is_raveled(self, make, transform):
        given = {"a": A(jnp.array([1.0, 2.0]), make()), "b": make(), "c": S(3.0, "s")}
        gradient = lw.filter_grad(lambda t: (t["a"].x ** 2).sum() + t["c"].x)
        structure = lw.ravel(given)[1]
        found = transform(lambda t: structure.ravel(gradient(t)))(given)
        assert found.tolist() == [2, 4, 1]

    def test_the_gradient_that_jax_gives_for_ints(self):
        given = [3.0, 2, True]
        gradient = jax.grad(lambda t: t[0] * t[1], allow_int=True)(given)
        assert lw.ravel(given)[1].ravel(gradient).tolist() == [2]

    def test_a_python_int_may_have_passed_through_jit(self):
        state = {"x": jnp.array([3.0, 4.0]), "steps": 100, "done": False}
        structure = lw.ravel(state)[1]
        later = jax.jit(lambda s: s | {"steps": s["steps"] + 1})(state)
        assert structure.ravel(later).tolist() == [3, 4]
        assert jax.jit(structure.ravel)(state).tolist() == [3, 4]

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda: {"w": None}, r"given\):\n  \['w'\]: type differs[^\n]*$"),
            (lambda: {"w": jnp.ones(3)}, r"\['w'\] was raveled as f32\[2\]"),
            (lambda: {"n": 4}, r"\['n'\] was raveled as 3"),
            (lambda: {"n": jnp.asarray(3.0)}, r"\['n'\] was raveled as 3"),
            (lambda: {"n": jnp.full(2, 3)}, r"\['n'\] was raveled as 3"),
            (lambda: {"n": jax.random.key(0)}, r"\['n'\] was raveled as 3"),
            (lambda: {"n": [None]}, r"\['n'\]: type differs"),
            (lambda: {"f": "tanh"}, r"\['f'\] was raveled as 'relu'"),
            (lambda: {"f": jnp.asarray(0)}, r"\['f'\] was raveled as 'relu'"),
            (lambda: {"more": None}, r"\['more'\]: structure"),
        ],
    )
    def test_another_tree_is_still_refused(self, change, message):
        given = {"w": jnp.ones(2), "n": 3, "f": "relu", "k": jax.random.key(0)}
        with pytest.raises(ValueError, match=message):
            lw.ravel(given)[1].ravel(given | {"k": None} | change())

    def test_like_needs_the_leaves_themselves(self):
        vector, structure = lw.ravel([1.0, jax.random.key(0)])
        with pytest.raises(ValueError, match=r"\[1\]: type differs"):
            structure.unravel(vector, like=[1.0, None])


def test_a_python_int_that_free_names_is_refused():
    given = {"x": 1.0, "n": 3}
    with pytest.raises((TypeError, ValueError), match=r"\['n'\].*3\.0"):
        lw.ravel(given, free=lambda t: (t["x"], t["n"]))
    for free in (lambda t: t, {"x": True, "n": True}):
        assert lw.ravel(given, free=free)[0].tolist() == [1]
