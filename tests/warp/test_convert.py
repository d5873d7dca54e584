import gc
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from tests.foreign import each_library, network
from tests.support import A, Lazy, P, S, paths, run_python

wp = pytest.importorskip("warp", reason="needs the extra leafwise[warp]")

from leafwise.warp import to_jax, to_warp  # noqa: E402
from leafwise.warp._dtypes import widens  # noqa: E402


def ramp(*shape, dtype=jnp.float32):
    return jnp.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def assert_same(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "element", "outer"),
    [
        ((5, 3), None, wp.float32, (5, 3)),
        ((5, 3), Any, wp.float32, (5, 3)),
        ((5, 3), float, wp.float32, (5, 3)),
        ((5, 3), jnp.float32, wp.float32, (5, 3)),
        ((5, 3), (-1, None), wp.vec3f, (5,)),
        ((5, 3), (-1, Any), wp.vec3f, (5,)),
        ((5, 3), (3, None), wp.vec3f, (5,)),
        ((5, 3), (3, wp.float32), wp.vec3f, (5,)),
        ((5, 3), wp.vec3, wp.vec3f, (5,)),
        ((5, 4), wp.quat, wp.quatf, (5,)),
        ((2, 5, 7), (-1, None), wp.types.vector(7, wp.float32), (2, 5)),
        ((5, 3, 3), (-1, -1, None), wp.mat33f, (5,)),
        ((5, 2, 3), (-1, -1, Any), wp.types.matrix((2, 3), wp.float32), (5,)),
        ((5, 2, 3), (2, -1, None), wp.types.matrix((2, 3), wp.float32), (5,)),
        ((2, 1, 2, 1, 2, 2), (-1, -1, None), wp.mat22f, (2, 1, 2, 1)),
        ((5, 1), (-1, None), wp.types.vector(1, wp.float32), (5,)),
        ((0, 3), (-1, None), wp.vec3f, (0,)),
        ((3,), (-1, None), wp.vec3f, (1,)),
        ((), None, wp.float32, (1,)),
    ],
)
def test_element_types_and_the_way_back(shape, dtype, element, outer):
    array = ramp(*shape)
    converted = to_warp(array, dtype)
    assert converted.dtype is element
    assert converted.shape == outer
    assert_same(converted.numpy().reshape(shape), array)
    assert_same(to_jax(converted), array)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int32", "uint64", "float16", "bfloat16", "float64"]
)
@pytest.mark.parametrize("setting", [None, (-1, None)])
def test_every_scalar_type_comes_back(dtype, setting, x64):
    array = ramp(4, 2, dtype=dtype)
    assert_same(to_jax(to_warp(array, setting)), array)


def test_memory_is_shared_and_kept_alive():
    array = ramp(64, 3)
    converted = to_warp(array, (-1, None))
    assert converted.ptr == array.unsafe_buffer_pointer()
    back = to_jax(converted)
    assert back.unsafe_buffer_pointer() == converted.ptr
    del array, converted
    gc.collect()
    assert_same(back, ramp(64, 3))


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[1:],
        lambda a: a[::2],
        lambda a: a[:, 1:],
        lambda a: a[:, 1],
        lambda a: a.transpose(),
    ],
)
def test_strided_and_unaligned_arrays(view):
    values = np.asarray(ramp(6, 3))
    assert_same(to_jax(view(wp.array(values))), view(values))
    assert_same(to_jax(to_warp(view(values), (-1, None))), view(values))
    assert_same(to_jax(to_warp(view(wp.array(values)), (-1, None))), view(values))


def test_reversed_and_broadcast_strides():
    values = np.asarray(ramp(4))
    assert_same(to_warp(values[::-1]).numpy(), values[::-1])
    row = wp.array(values)
    repeated = wp.array(ptr=row.ptr, dtype=float, shape=(3, 4), strides=(0, 4))
    assert_same(to_jax(repeated), np.tile(values, (3, 1)))


def test_column_major_jax_arrays():
    array = jnp.from_dlpack(np.asfortranarray(ramp(4, 3)))
    assert_same(to_warp(array, wp.vec3).numpy(), ramp(4, 3))


def test_indexed_arrays():
    points = wp.array(np.asarray(ramp(4, 3)), dtype=wp.vec3)
    picked = wp.indexedarray(points, [wp.array([3, 0], dtype=int)])
    assert_same(to_jax([picked])[0], np.asarray(ramp(4, 3))[[3, 0]])


def test_numpy_arrays_are_copied_at_full_width():
    values = np.array([1 + 2.0**-40], ">f8")
    converted = to_warp(values)
    assert converted.dtype is wp.float64
    assert converted.numpy()[0] == values[0]
    native = np.ones(64, np.float32)
    to_warp(native).zero_()
    assert native.all()


def test_a_warp_array_is_kept_or_viewed():
    array = wp.zeros((4, 3), dtype=float, requires_grad=True)
    assert to_warp(array) is to_warp(array, float) is array
    assert to_warp(array, (-1, None)).dtype is wp.vec3f


def test_widening_needs_no_x64():
    converted = to_warp(ramp(2, 3), (-1, wp.float64))
    assert converted.dtype is wp.vec3d
    assert_same(converted.numpy(), np.arange(6.0).reshape(2, 3))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (np.float64, wp.vec3),
        (np.float32, wp.float16),
        (np.float32, wp.int64),
        (np.float16, wp.bfloat16),
        (np.int32, wp.float32),
        (np.int64, wp.float64),
        (np.int32, wp.uint32),
        (np.uint8, wp.bool),
    ],
)
def test_to_warp_never_narrows(source, target):
    with pytest.raises(TypeError, match=r"can't hold every value of \['a'\]\.x"):
        to_warp({"a": S(np.ones((2, 3), source), "")}, target)


@pytest.mark.parametrize("dtype", [wp.float64, wp.int64, wp.vec3d])
def test_to_jax_never_narrows(dtype):
    with pytest.raises(TypeError, match=r"narrow \.x\[0\] from .64.*jax_enable_x64"):
        to_jax(S([wp.zeros(2, dtype=dtype)], ""))


@pytest.mark.parametrize(
    ("array", "dtype", "error", "message"),
    [
        (np.ones((5, 2), "f"), wp.vec3, ValueError, r"trailing axes \(3,\), but \[0\]"),
        (np.ones((5, 2), "f"), (3, None), ValueError, r"\[0\] is f32\[5,2\]"),
        (np.ones(3, "f"), (-1, -1, None), ValueError, "trailing axes"),
        (np.ones((3, 0), "f"), (-1, None), ValueError, "trailing axes"),
        (np.ones((1,) * 5, "f"), None, ValueError, r"at most 4 axes, but \[0\]"),
        (np.ones(3, "f"), (0, None), TypeError, "is no dtype"),
        (np.ones(3, "f"), (-1,), TypeError, "is no dtype"),
        (np.ones(3, "f"), (-1, wp.vec3), TypeError, "is no dtype"),
        (np.ones(3, "f"), (-1, -1, -1, None), TypeError, "is no dtype"),
        (np.ones(3, "f"), str, TypeError, "Warp has no type"),
        (np.ones(3, "F"), None, TypeError, r"no type for c64, the dtype of \[0\]"),
        (np.ma.ones(3), None, TypeError, r"\[0\] is a masked array"),
    ],
)
def test_mistakes_are_named(array, dtype, error, message):
    with pytest.raises(error, match=message):
        to_warp([array], dtype)


def test_struct_arrays_are_refused():
    @wp.struct
    class Pair:
        a: float

    with pytest.raises(TypeError, match=r"JAX has no dtype for .*\['pairs'\]"):
        to_jax({"pairs": wp.zeros(2, dtype=Pair)})


def test_unreadable_arrays_are_refused():
    with pytest.raises(TypeError, match=r"\.x: it is traced.*jax_kernel"):
        jax.jit(to_warp)(S(ramp(3), ""))
    gone = ramp(3)
    gone.delete()
    with pytest.raises(TypeError, match="deleted"):
        to_warp(gone)


def test_a_handle_is_not_baked_into_compiled_code():
    with pytest.raises(TypeError, match=r"present contents of \.x"):
        jax.jit(to_jax)(S(wp.zeros(3), ""))


def test_several_devices():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    array = ramp(8)
    for place in (jax.devices("cpu")[2], jax.NamedSharding(mesh, jax.P())):
        assert_same(to_warp(jax.device_put(array, place)).numpy(), array)
    with pytest.raises(ValueError, match=r"\[0\] is split over 4"):
        to_warp([jax.device_put(array, jax.NamedSharding(mesh, jax.P("x")))])


@pytest.mark.parametrize("size", [0, 64])
def test_a_cpu_array_goes_to_the_default_device_and_follows_other_arguments(size):
    device = jax.devices("cpu")[1]
    with jax.default_device(device):
        assert to_jax(wp.ones(size)).devices() == {device}
    assert (to_jax(wp.ones(size)) + jax.device_put(1.0, device)).devices() == {device}


def test_a_scalar_type_is_taken_exactly_if_it_holds_every_value():
    integers = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    floats = ["float16", "bfloat16", "float32", "float64"]
    extremes = {"bool": [True]}
    extremes |= {n: [np.iinfo(n).min, np.iinfo(n).max] for n in integers}
    extremes |= {n: [jnp.finfo(n).max, 1 + jnp.finfo(n).eps] for n in floats}
    for source, target in itertools.product(extremes, repeat=2):
        values = np.array(extremes[source], source)
        with np.errstate(all="ignore"):
            is_exact = values.astype(target).tolist() == values.tolist()
        assert widens(np.dtype(source), np.dtype(target)) == is_exact, (source, target)


def mixed_tree():
    return {
        "auto": A(ramp(2, 3), ramp(4)),
        "mixed": A(jnp.float32(2), [ramp(2), "relu"]),
        "static": S(1.5, np.arange(3)),
        "enums": (P.B, P(jnp.array([0, 2])), Lazy.B),
        "key": jax.random.key(0),
        "partial": lw.partial(jnp.add, ramp(2)),
        "proxy": lw.PyTreeProxy({"w": ramp(2), "name": "w"}),
        "none": None,
    }


def check_round_trip():
    tree = mixed_tree()
    converted = to_warp(tree)
    assert type(converted["auto"]) is A
    for array in (
        converted["auto"].s,
        converted["mixed"].x,
        converted["mixed"].s[0],
        converted["proxy"]["w"],
    ):
        assert isinstance(array, wp.array)
    assert converted["enums"][0] is P.B
    assert converted["enums"][1].tolist() == [P.A, P.C]
    assert converted["key"] is tree["key"]
    assert isinstance(converted["static"].s, np.ndarray)
    back = to_jax(converted)
    assert lw.tree.diff(back, tree) == []
    assert jax.tree.structure(back) == jax.tree.structure(tree)


def test_trees_keep_classes_statics_enums_and_roles():
    check_round_trip()


def test_an_assigned_handle_in_an_auto_field_becomes_a_child():
    assert paths(to_jax(A(None, [wp.zeros(2), "relu"]))) == [".s[0]"]


@each_library
def test_other_libraries(cls):
    tree = network(cls)
    converted = to_warp(tree)
    assert isinstance(converted.layers[0]["w"], wp.array)
    assert lw.tree.diff(to_jax(converted), tree) == []


def test_dtypes_by_field():
    tree = A([ramp(5, 3), ramp(5, 2)], {"f": ramp(5, 3, 3), "mass": ramp(5)})
    converted = to_warp(tree, {"x": (-1, None), "s": {"f": (-1, -1, None)}})
    assert [array.dtype for array in converted.x] == [wp.vec3f, wp.vec2f]
    assert [array.dtype for array in converted.s.values()] == [wp.mat33f, wp.float32]
    with pytest.raises(ValueError, match="Did you mean 'mass'"):
        to_warp(tree, {"s": {"mas": float}})


def test_a_fresh_process_without_the_prelude():
    code = """
        import jax, warp as wp
        from tests.warp.test_convert import check_round_trip

        assert not jax.tree_util.is_tree_node(wp.array)
        check_round_trip()  # Nothing has started Warp yet.
    """
    run_python(code, env={"LEAFWISE_PRELUDE": "0"})


def test_requires_grad_shares_memory_and_keeps_a_lone_element():
    array = ramp(3)
    converted = to_warp(array, wp.vec3, requires_grad=True, device=wp.get_device("cpu"))
    assert converted.grad.shape == (1,)
    assert to_warp(array, requires_grad=True).ptr == array.unsafe_buffer_pointer()
    assert_same(to_jax(to_warp(converted, requires_grad=False)), array)
    assert to_warp(ramp(0), requires_grad=True).requires_grad


def test_the_options_leave_a_given_warp_array_as_it_is():
    plain, tracked = wp.ones(2), wp.ones(2, requires_grad=True)
    assert to_warp(tracked, device="cpu") is tracked is to_warp(tracked, requires_grad=True)
    indexed = plain[wp.array([1, 0], dtype=int)]
    for given, wanted in [(plain, True), (indexed, True), (tracked, False)]:
        converted = to_warp(given, requires_grad=wanted)
        assert converted.requires_grad is wanted
        assert converted.numpy().tolist() == [1, 1]
    assert (plain.requires_grad, tracked.requires_grad) == (False, True)


def test_an_unknown_device_is_refused():
    with pytest.raises(ValueError, match="abacus"):
        to_warp(ramp(2), device="abacus")
