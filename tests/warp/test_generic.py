"""Code that is written once for both precisions: types, structs and factories."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

wp = pytest.importorskip("warp", reason="needs the extra leafwise[warp]")

from leafwise.warp import (  # noqa: E402
    jax_callable,
    jax_kernel,
    struct,
    to_jax,
    to_warp,
    types,
)

# Single precision rounds this to 1, so a result shows which precision was used.
FINE = 1 + 2.0**-40


@pytest.fixture(params=[np.float32, np.float64])
def real(request):
    with jax.enable_x64(request.param is np.float64):
        yield request.param


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@struct
class Spring:
    """A spring."""

    stiffness: Any
    copies: int

    @classmethod
    def __annotations_factory__(cls, dtype):
        return {"stiffness": dtype, "rest": wp.array[wp.types.vector(2, dtype)]}

    def describe(self):
        return f"{self.copies} springs"


@wp.kernel(module="unique")
def forces(spring: Any, x: wp.array[Any], out: wp.array[Any]):
    i = wp.tid()
    for _ in range(spring.copies):
        out[i] += spring.stiffness * (spring.rest[i] - x[i])


@wp.kernel(module="unique")
def pick(x: wp.array[Any], at: wp.array[Any], factor: Any, out: wp.array[Any]):
    i = wp.tid()
    out[i] = factor * x[at[i]][1]


def test_every_named_type_follows_the_mode(real):
    scalar = wp.dtype_from_numpy(np.dtype(real))
    assert types.floating is scalar
    for n in range(1, 10):
        assert getattr(types, f"vec{n}") is types.vector(n)
        for m in range(1, 10):
            assert getattr(types, f"mat{n}{m}") is types.matrix((n, m))
    for element, shape in [
        (types.vec1, (1,)),
        (types.vec3, (3,)),
        (types.vector(12), (12,)),
        (types.mat23, (2, 3)),
        (types.mat33, (3, 3)),
        (types.matrix([2, 11]), (2, 11)),
    ]:
        assert_same(wp.zeros(1, dtype=element).numpy(), np.zeros((1, *shape), real))


def test_a_kernel_written_with_the_named_types(real):
    @jax_kernel
    @wp.kernel(module="unique")
    def transform(m: wp.array[types.mat25], out: wp.array[types.vec2]):
        i = wp.tid()
        out[i] = m[i] * types.vec5(types.floating(2.0))

    m = FINE * np.eye(2, 5, dtype=real)[None]
    assert_same(transform(m)[0], 2 * m.sum(2))


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda: types.vec10, r"vector\(n\)"),
        (lambda: types.mat3, "mat11 to mat99"),
        (lambda: types.vector(0), "positive int"),
        (lambda: types.vector(2.0), "positive int"),
        (lambda: types.matrix(3), "pair of positive ints"),
        (lambda: types.matrix((3, -1)), "pair of positive ints"),
    ],
)
def test_mistakes_in_a_type(read, message):
    with pytest.raises((AttributeError, ValueError), match=message):
        read()


def test_a_generic_struct_in_a_kernel(real):
    rest = np.array([[1, 2], [4, 8]], real)
    spring = Spring()
    spring.stiffness, spring.rest, spring.copies = FINE, to_warp(rest, types.vec2), 2
    x, out = wp.zeros(2, dtype=types.vec2), wp.zeros(2, dtype=types.vec2)
    wp.launch(forces, 2, [spring, x, out])
    assert_same(to_jax(out), 2 * FINE * rest)
    assert isinstance(spring, Spring)
    assert isinstance(spring, Spring[types.floating].instance_type)
    assert spring.describe() == "2 springs"


def test_a_struct_type_is_made_once_for_each_class_and_scalar():
    class Damped(Spring):
        @classmethod
        def __annotations_factory__(cls, dtype):
            return {**super().__annotations_factory__(dtype), "damping": dtype}

    assert Spring[wp.float64] is Spring[wp.float64] is not Spring[wp.float32]
    assert Spring[float] is Spring[wp.float32]
    assert list(Spring[float].vars) == ["stiffness", "rest", "copies"]
    assert list(Damped[float].vars) == ["stiffness", "rest", "damping", "copies"]
    assert Damped().damping == 0


def test_both_precisions_of_a_struct_share_a_module(x64):
    @struct(module="both precisions")
    class Scale:
        @staticmethod
        def __annotations_factory__(dtype):
            return {"by": dtype}

    def kernel_for(dtype):
        concrete = Scale[dtype]

        @wp.kernel(module="both precisions")
        def fill(scale: concrete, out: wp.array[dtype]):
            out[0] = scale.by

        return fill

    kernels = {dtype: kernel_for(dtype) for dtype in (wp.float32, wp.float64)}
    for (dtype, kernel), expected in zip(kernels.items(), (1, FINE), strict=True):
        scale, out = Scale[dtype](), wp.zeros(1, dtype=dtype)
        scale.by = FINE
        wp.launch(kernel, 1, [scale, out])
        assert out.numpy().tolist() == [expected]


def test_a_class_without_a_factory_is_a_plain_struct():
    @struct
    class Pair:
        first: float
        second: wp.vec2

    assert wp.types.type_is_struct(Pair)
    assert Pair().second == wp.vec2(0.0)


def test_mistakes_in_a_struct():
    def declare(factory):
        return struct(type("Bad", (), {"__annotations_factory__": factory}))

    with pytest.raises(TypeError, match="needs @classmethod"):
        declare(lambda cls, dtype: {})
    with pytest.raises(TypeError, match="Return a dict"):
        declare(classmethod(lambda cls, dtype: None))()
    for wrong in (np.float32, jnp.float32, "float32", [float]):
        with pytest.raises(TypeError, match=r"Spring\[...\] needs a Warp type"):
            Spring[wrong]
    with pytest.raises(TypeError, match="Assign to its fields"):
        Spring(stiffness=1.0)
    with pytest.raises(TypeError, match="Expected a class"):
        struct("unique")


def pick_types(dtype, index):
    return [wp.array[wp.types.vector(2, dtype)], wp.array[index], dtype, wp.array[dtype]]


def pick_types_by_name(*scalars):
    return dict(zip(["x", "at", "factor", "out"], pick_types(*scalars), strict=True))


def pick_function(dtype, index):
    vec2 = wp.types.vector(2, dtype)

    def picked(
        x: wp.array[vec2], at: "wp.array[index]", factor: dtype, out: wp.array[dtype]
    ):
        wp.launch(pick, out.shape, [x, at, factor, out])

    return picked


@pytest.mark.parametrize(
    "function",
    [
        jax_kernel(pick, arg_types_factory=pick_types),
        jax_kernel(arg_types_factory=pick_types_by_name)(pick),
        jax_callable(pick_function, generic=True),
    ],
    ids=["list", "dict", "function"],
)
def test_a_factory_decides_the_types(function, real):
    x, at = np.array([[1, 2], [3, 4]], real), np.array([1, 1], np.int32)

    def picked(x):
        return function(x, at, FINE)[0]

    assert_same(picked(x), FINE * x[at, 1])
    assert_same(function(x, at, factor=real(2))[0], 2 * x[at, 1])
    assert_same(jax.jit(jax.vmap(picked))(np.stack([x, -x]))[1], -FINE * x[at, 1])
    gradient = jax.grad(lambda x: picked(x).sum())(x)
    assert_same(gradient, FINE * np.array([[0, 0], [0, 2]], real))


def test_a_function_is_made_once_for_each_set_of_dtypes(x64):
    made = []

    @jax_callable(generic=True)
    def copy(dtype):
        """Copy."""
        made.append(dtype)

        def run(x: wp.array[dtype], out: wp.array[dtype]) -> None:
            wp.copy(out, x)

        return run

    for x in (np.ones(2), np.ones(3, np.int8), np.arange(4.0)):
        assert_same(copy(x)[0], x)
        assert_same(jax.jit(copy)(x)[0], x)
    assert made == [wp.float64, wp.int8]
    assert (copy.__name__, copy.__doc__) == ("copy", "Copy.")


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (
            lambda: jax_kernel(pick, arg_types_factory=lambda dtype: []),
            r"\(float32, int32\), but arg_types_factory of pick takes \(dtype\)",
        ),
        (lambda: jax_kernel(pick, arg_types_factory=lambda *_: None), "gave None"),
        (
            lambda: jax_kernel(
                pick, arg_types_factory=lambda _, n: pick_types(wp.float64, n)
            ),
            r"Expected f64\[_,2\] for pick's argument 'x', got f32\[2,2\]",
        ),
        (lambda: jax_callable(lambda dtype: None, generic=True), r"takes \(dtype\)"),
        (lambda: jax_callable(lambda *_: None, generic=True), "must return the function"),
        (lambda: jax_callable(pick, generic=True), "use jax_kernel"),
    ],
)
def test_mistakes_in_a_factory(declare, message):
    with pytest.raises(TypeError, match=message):
        declare()(jnp.ones((2, 2)), jnp.zeros(2, int), 1.0)


def test_a_factory_gets_no_type_that_jax_would_narrow():
    with pytest.raises(TypeError, match=r"narrow argument 0 .* pick_function from f64"):
        jax_callable(pick_function, generic=True)(np.ones((2, 2)), jnp.zeros(2, int), 1.0)


def test_to_warp_gives_gradient_arrays_for_a_tape(real):
    given = {"x": np.array([[1, 2], [3, 4]], real), "out": jnp.zeros(2), "name": "m"}
    tree = to_warp(given, {"x": types.vec2}, requires_grad=True, device="cpu")
    out = wp.clone(tree["out"])
    with wp.Tape() as tape:
        at = to_warp(np.array([1, 1], np.int32))
        wp.launch(pick, 2, [tree["x"], at, types.floating(FINE), out])
    tape.backward(grads={out: wp.ones_like(out)})
    assert_same(to_jax(tree["x"].grad), FINE * np.array([[0, 0], [0, 2]], real))
    assert (tree["name"], tree["x"].device, at.requires_grad) == ("m", "cpu", False)
