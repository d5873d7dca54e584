from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import P, counted

wp = pytest.importorskip("warp", reason="needs the extra leafwise[warp]")

from leafwise.warp import _binding, jax_callable, jax_kernel  # noqa: E402
from leafwise.warp._values import Carrier  # noqa: E402

Floats = wp.array[float]
Vectors = wp.array[wp.types.vector(Any, wp.Float)]
X = np.array([1.0, 2.0, 4.0, 7.0], np.float32)
BATCH = np.stack([X, X**2, -X])


@wp.kernel
def times_next(x: Floats, out: Floats):
    i = wp.tid()
    out[i] = x[i] * x[(i + 1) % x.shape[0]]


def plain_times_next(x):
    return x * jnp.roll(x, -1)


@wp.kernel
def bin_squares(x: Floats, bins: wp.array[int], total: Floats, count: wp.array[int]):
    i = wp.tid()
    wp.atomic_add(total, bins[i], x[i] * x[i])
    wp.atomic_add(count, bins[i], 1)


@wp.kernel
def add_scaled(x: Floats, factor: Floats, y: Floats):
    i = wp.tid()
    y[i] = y[i] + factor[0] * x[i]


@wp.kernel
def count_from(start: int, step: wp.vec2, out: wp.array[wp.vec2]):
    i = wp.tid()
    out[i] = float(start + i) * step


@wp.kernel(enable_backward=False)
def forward_only(x: Floats, out: Floats):
    out[wp.tid()] = x[wp.tid()]


# Each new overload compiles its whole module again, so these have their own.
@wp.kernel(module="unique")
def scale(x: wp.array[Any], factor: Any, out: wp.array[Any]):
    i = wp.tid()
    out[i] = x[i] * factor


@wp.kernel(module="unique")
def lengths(x: Vectors, out: wp.array[wp.Float]):
    i = wp.tid()
    out[i] = wp.length(x[i])


@wp.kernel(module="unique")
def real_parts(x: wp.array[Any], out: wp.array[Any]):
    i = wp.tid()
    out[i] = x[i].w


wp.overload(real_parts, [wp.array[wp.quat], Floats])


def twice(x: Floats, out: Floats):
    between = wp.empty_like(x)
    wp.launch(times_next, x.shape, [x, between])
    wp.launch(times_next, x.shape, [between, out])


neighbours = pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (jax_kernel(times_next), plain_times_next),
        (jax_callable(twice), lambda x: plain_times_next(plain_times_next(x))),
    ],
    ids=["kernel", "callable"],
)


def assert_close(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def gradient(function):
    return jax.grad(lambda x: function(x)[0].sum())


@neighbours
def test_eager_and_jitted(ours, plain):
    for function in (ours, jax.jit(ours)):
        (out,) = function(X)
        assert_close(out, plain(X))


@neighbours
def test_vmap_keeps_lanes_apart(ours, plain):
    assert_close(jax.vmap(ours)(BATCH)[0], jax.vmap(plain)(BATCH))
    assert_close(jax.vmap(ours, 1)(BATCH)[0], jax.vmap(plain, 1)(BATCH))
    deep = np.stack([BATCH, BATCH + 1])
    assert_close(jax.vmap(jax.vmap(ours))(deep)[0], jax.vmap(jax.vmap(plain))(deep))


@neighbours
def test_gradients(ours, plain):
    expected = jax.vmap(jax.grad(lambda x: plain(x).sum()))(BATCH)
    assert_close(jax.jit(jax.vmap(gradient(ours)))(BATCH), expected)
    assert_close(gradient(jax.vmap(ours))(BATCH), expected)
    assert_close(jax.jacrev(ours)(X)[0], jax.jacrev(plain)(X))


@neighbours
def test_a_cotangent_survives_the_backward_pass(ours, plain):
    cotangent = jnp.ones(4)
    pull = jax.vjp(ours, X)[1]
    for _ in range(2):
        assert_close(pull((cotangent,))[0], jax.vjp(plain, X)[1](jnp.ones(4))[0])
    assert cotangent.tolist() == [1.0] * 4


def test_accumulating_outputs_start_at_zero_and_integers_pass_grad():
    binned = jax_kernel(bin_squares, num_outputs=2, output_dims=3)
    bins = jnp.array([0, 2, 0, 2])
    totals, counts = jax.lax.map(lambda x: binned(x, bins), BATCH)
    assert_close(totals, jax.vmap(lambda x: jnp.zeros(3).at[bins].add(x * x))(BATCH))
    assert counts.tolist() == [[2, 0, 2]] * 3
    weights = jnp.array([1.0, 10.0, 100.0])
    gradients = jax.vmap(jax.grad(lambda x: binned(x, bins)[0] @ weights))(BATCH)
    assert_close(gradients, 2 * BATCH * weights[bins])
    total, count = binned(X, bins, output_dims={"total": 5})
    assert (total.shape, count.shape) == ((5,), (4,))


def test_a_traced_scalar_goes_in_as_an_array_and_gets_a_gradient():
    scaled = jax_kernel(add_scaled)
    assert jax.grad(lambda factor: scaled(X, factor)[0].sum())(2.0) == X.sum()
    assert_close(jax.vmap(scaled, (None, 0))(X, X)[0], jnp.outer(X, X))


def test_in_out_arguments_leave_the_input_as_it_was():
    update = jax_kernel(add_scaled, in_out_argnames=["y"])
    y = jnp.ones(4)
    assert_close(update(X, jnp.float32(2), y)[0], 1 + 2 * X)
    assert y.tolist() == [1.0] * 4
    with pytest.raises(TypeError, match="overwrites 'y'"):
        gradient(lambda x: update(x, jnp.float32(2), y))(X)


@pytest.fixture(params=["array", "constants"])
def each_carrier(request, monkeypatch):
    """Pass plain values in both ways, of which a machine would use only one."""
    if request.param == "constants":
        monkeypatch.setattr(
            _binding, "Carrier", lambda plain, as_array: Carrier(plain, False)
        )
    return request.param


def test_plain_values_keywords_and_launch_dims(each_carrier):
    counter = jax_kernel(launch_dims=2)(count_from)
    assert counter(1, (1.0, 2.0))[0].tolist() == [[1, 2], [2, 4]]
    assert counter(step=wp.vec2(1.0, 0.0), start=3, launch_dims=1)[0].tolist() == [[3, 0]]
    assert counter(1, np.ones(2), launch_dims=0)[0].shape == (0, 2)
    assert not np.signbit(counter(1, (0.0, 0.0))[0]).any()
    assert np.signbit(counter(1, (-0.0, -0.0))[0]).all()


def test_empty_arrays():
    empty = jnp.zeros(0)
    assert jax_kernel(times_next)(empty)[0].shape == (0,)
    assert gradient(jax_kernel(times_next))(empty).shape == (0,)


def test_the_overload_follows_the_arguments(x64):
    scaled, traces = counted(lambda x: jax_kernel(scale)(x, 3)[0])
    fine = np.array([1 + 2.0**-40])
    for x in (X, fine, X.astype(np.int32), BATCH, BATCH.reshape(3, 2, 2), X):
        np.testing.assert_array_equal(scaled(x), 3 * x, strict=True)
    assert len(traces) == 5
    assert_close(gradient(lambda x: jax_kernel(scale)(x, 0.1))(fine), np.array([0.1]))


def test_an_output_takes_the_scalars_of_a_generic_vector():
    assert_close(jax_kernel(lengths)(BATCH)[0], jnp.linalg.norm(BATCH, axis=1))
    expected = jax.grad(lambda x: jnp.linalg.norm(x, axis=1).sum())(BATCH)
    assert_close(gradient(jax_kernel(lengths))(BATCH), expected)
    with pytest.raises(TypeError, match=r"i32\[3,4\] does not fit lengths's argument 'x'"):
        jax_kernel(lengths)(BATCH.astype(np.int32))


def test_a_declared_overload_wins():
    assert_close(jax_kernel(real_parts)(BATCH)[0], BATCH[:, 3])


def test_a_generic_function_with_options(x64):
    @jax_callable(num_outputs=2, output_dims={"first": 1})
    def scale_and_peek(
        x: "wp.array[Any]", factor: Any, out: wp.array[Any], first: wp.array[Any]
    ) -> None:
        """Scale."""
        wp.launch(scale, x.shape, [x, factor, out])
        wp.copy(first, out, count=1)

    assert (scale_and_peek.__name__, scale_and_peek.__doc__) == ("scale_and_peek", "Scale.")
    for x in (X, X.astype(np.float64)):
        out, first = scale_and_peek(x, 0.1)
        np.testing.assert_array_equal(out, x * 0.1, strict=True)
        assert first.tolist() == out[:1].tolist()
    assert gradient(lambda x: scale_and_peek(x, 2.0)[::-1])(X).tolist() == [2, 0, 0, 0]


def test_broadcast_all_joins_the_lanes(each_carrier):
    sizes = []

    @jax_callable(vmap_method="broadcast_all")
    def copy(x: Floats, out: Floats):
        sizes.append(x.shape)
        wp.copy(out, x)

    assert_close(jax.vmap(copy)(BATCH)[0], BATCH)
    assert sizes == [(12,)]
    double = jax_kernel(scale, vmap_method="broadcast_all")
    assert_close(jax.vmap(lambda x: double(x, 2.0))(BATCH)[0], 2 * BATCH)
    assert (jax.vmap(gradient(lambda x: double(x, 2.0)))(BATCH) == 2).all()


def test_a_call_may_choose_how_it_is_mapped():
    joined = jax.vmap(lambda x: jax_kernel(times_next)(x, vmap_method="broadcast_all"))
    assert_close(joined(BATCH)[0].ravel(), plain_times_next(BATCH.ravel()))


def test_plain_values_of_every_width_arrive_exactly(each_carrier):
    received = []

    @jax_callable(output_dims=1)
    def record(a: bool, b: wp.float64, c: wp.int8, d: wp.mat22, e: wp.uint64, out: Floats):
        received.extend([a, b.value, c.value, np.array(d).ravel().tolist(), e.value])

    record(True, 0.1, -3, np.array([[1, 2], [3, 4]]), 2**64 - 1)[0].block_until_ready()
    assert received == [True, 0.1, -3, [1, 2, 3, 4], 2**64 - 1]


def test_plain_values_under_other_transforms(each_carrier):
    def tripled(x):
        return jax_kernel(scale)(x, 3.0)

    x = jnp.asarray(X)
    with jax.transfer_guard("disallow"):
        (eager,), (jitted,) = tripled(x), jax.jit(tripled)(x)
        (pulled,) = jax.vjp(tripled, x)[1]((x,))
    for out in (eager, jitted, pulled):
        assert_close(out, 3 * X)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    sharded = jax.shard_map(tripled, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    assert gradient(sharded)(x).tolist() == [3] * 4
    joined = jax_kernel(scale, vmap_method="broadcast_all")
    assert jax.vmap(lambda x: joined(x, 3.0))(BATCH[:0])[0].shape == (0, 4)


def test_output_dims_may_include_the_axes_of_an_element():
    (out,) = jax_kernel(count_from)(1, (1.0, 2.0), launch_dims=1, output_dims=(2, 2))
    assert out.tolist() == [[1, 2], [0, 0]]


def test_new_values_and_new_wrappers_leave_nothing_in_warp(each_carrier):
    from warp._src.jax.ffi import _FFI_CALLABLE_REGISTRY as callbacks

    def run(factor):
        def scaled(x):
            return jax_kernel(scale)(x, factor, launch_dims=factor % 4 + 1, output_dims=4)

        active = np.arange(4) <= factor % 4
        out, pull = jax.vjp(jax.jit(scaled), X)
        assert out[0].tolist() == (factor * X * active).tolist()
        assert pull((jnp.ones(4),))[0].tolist() == (factor * active).tolist()
        return len(callbacks), sum(
            len(each.call_descriptors) for each in callbacks.values()
        )

    before, *_, after = map(run, range(10))
    assert after[0] == before[0]
    assert after[1] == before[1] or each_carrier == "constants"


def test_eager_calls_compile_once(caplog):
    function = jax_kernel(times_next, has_side_effect=True)
    with jax.log_compiles():
        function(X)
        assert "Compiling" in caplog.text
        caplog.clear()
        function(X + 1)
    assert "Compiling" not in caplog.text


def test_several_devices():
    function = jax_kernel(times_next)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    x = jax.device_put(jnp.arange(8.0), jax.NamedSharding(mesh, jax.P("x")))
    assert_close(jax.jit(function)(x)[0], plain_times_next(jnp.arange(8.0)))
    ours, plain = (
        jax.shard_map(f, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
        for f in (function, lambda x: (plain_times_next(x),))
    )
    assert_close(ours(x)[0], plain(x)[0])
    assert_close(gradient(ours)(x), gradient(plain)(x))


def test_the_gradient_of_an_input_that_all_shards_share():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    specs = {"in_specs": (jax.P("x"), jax.P()), "out_specs": jax.P("x")}
    scaled = jax.shard_map(jax_kernel(add_scaled), mesh=mesh, **specs)
    assert gradient(lambda factor: scaled(X, factor))(jnp.ones(1)).tolist() == [X.sum()]


def untracked(x: Floats, out: Floats):
    between = wp.empty(x.shape, dtype=float)
    wp.launch(times_next, x.shape, [x, between])
    wp.launch(times_next, x.shape, [between, out])


def through_numpy(x: Floats, out: Floats):
    wp.copy(out, wp.array(2 * x.numpy()))


def without_adjoint(x: Floats, out: Floats):
    wp.launch(forward_only, x.shape, [x, out])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jax_kernel(forward_only), "enable_backward is False"),
        (jax_kernel(times_next, enable_backward=False), "enable_backward is False"),
        (jax_callable(untracked), "'out' has no gradient array"),
        (jax_callable(without_adjoint), "forward_only is built with enable_backward=False"),
        (
            jax_callable(through_numpy, graph_mode=wp.JaxCallableGraphMode.NONE),
            "saw nothing write through_numpy's argument 'out'",
        ),
    ],
)
def test_a_gradient_that_would_be_lost_is_refused(function, message):
    assert function(X)[0].all()
    with pytest.raises((TypeError, ValueError, jax.errors.JaxRuntimeError), match=message):
        gradient(function)(X).block_until_ready()


def test_only_first_derivatives_in_reverse_mode():
    function = jax_kernel(times_next)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(function, (X,), (X,))
    with pytest.raises(ValueError, match="cannot be differentiated"):
        gradient(gradient(function))(X)


def unannotated(x, out: Floats):
    wp.copy(out, x)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: jax_kernel(twice), "Put @wp.kernel below"),
        (lambda: jax_callable(times_next), "use jax_kernel"),
        (lambda: jax_callable(unannotated), "'x' must be positional and have a Warp type"),
        (lambda: jax_kernel(times_next, num_outputs=3), "from 1 to 2, got 3"),
        (lambda: jax_kernel(scale, num_outputs=2), "'factor' is an output, but no array"),
        (lambda: jax_kernel(add_scaled, in_out_argnames=["yy"]), "Did you mean 'y'"),
        (lambda: jax_kernel(times_next, vmap_method="expand_dims"), "Use one of"),
        (lambda: jax_kernel(times_next, arg_types_factory=list), "nothing to choose"),
        (lambda: jax_kernel(times_next, has_side_effects=True), "mean 'has_side_effect'"),
    ],
)
def test_mistakes_in_a_declaration(declare, message):
    with pytest.raises((TypeError, ValueError), match=message):
        declare()


@pytest.mark.parametrize(
    ("kernel", "args", "kwargs", "message"),
    [
        (times_next, (X, X), {}, r"times_next takes \(x\)"),
        (times_next, (np.ones(2),), {}, r"Expected f32\[_\] .* 'x', got f64\[2\]"),
        (times_next, (BATCH,), {}, r"Expected f32\[_\] .* got f32\[3,4\]"),
        (times_next, ([1.0],), {}, "Expected a JAX or NumPy array"),
        (times_next, (P(jnp.arange(2)),), {}, r"of its \.value"),
        (times_next, (X,), {"output_dims": (2, 2)}, "'out' is 1-dimensional"),
        (times_next, (X,), {"output_dims": {"ou": 2}}, "Did you mean 'out'"),
        (times_next, (X,), {"launch_dims": 2.5}, "launch_dims of times_next is 2.5"),
        (times_next, (X,), {"vmap_method": "expand_dims"}, "Use one of"),
        (scale, (np.ones(2), 1.0), {}, "narrow scale's argument 'x' from f64"),
        (scale, (np.ones(2, np.int32), 0.5), {}, "'factor', can't hold 0.5"),
        (scale, (X, 1e300), {}, "can't hold 1e"),
        (scale, (X, 1e-50), {}, "can't hold 1e"),
        (scale, (X, 2**24 + 1), {}, "can't hold 16777217"),
        (count_from, (2**31, (0, 0)), {}, "'start', can't hold 2147483648"),
        (count_from, (1, 0.0), {}, "'step', can't hold 0.0"),
        (count_from, (1, (0, 0)), {}, "Give launch_dims"),
    ],
)
def test_mistakes_in_a_call(kernel, args, kwargs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_kernel(kernel)(*args, **kwargs)


def test_a_traced_plain_value_is_refused():
    with pytest.raises(TypeError, match=r"'factor' while tracing.*static\(\) field"):
        jax.jit(jax_kernel(scale))(X, 2.0)
