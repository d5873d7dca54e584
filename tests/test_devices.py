"""Our classes over several CPU devices, and over two processes."""

import concurrent.futures
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import leafwise as lw
from leafwise import tree
from leafwise.optimize import minimize
from leafwise.testing import assert_equal
from tests.support import A, Lazy, P, counted, run_python


@lw.frozen
class Field:
    values: jax.Array
    extra: object = lw.auto()
    phase: object
    name: str = lw.static(default="field")


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((4,), ("x",), (request.param,))


@pytest.fixture(params=[P, Lazy])
def field(request):
    return Field(jnp.arange(16.0).reshape(8, 2), [jnp.ones(3), "relu"], request.param.A)


def specs(field):
    return tree.mask(field, lambda f: f.values, jax.P("x"), jax.P())


def shardings(field, mesh):
    return jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs(field))


def advance(field):
    phases = type(field.phase)
    phase = phases.where(field.phase == phases.A, phases.B, phases.A)
    return lw.replace(field, values=field.values + field.extra[0].sum(), phase=phase)


@pytest.mark.parametrize("donate", [(), (0,)])
def test_jit_with_named_shardings(field, mesh, donate):
    expected, placed = advance(advance(advance(field))), shardings(field, mesh)
    step, traces = counted(
        advance,
        lambda f: jax.jit(
            f, in_shardings=(placed,), out_shardings=placed, donate_argnums=donate
        ),
    )
    first = jax.device_put(jax.tree.map(jnp.copy, field), placed)
    result = step(step(step(first)))
    assert_equal(result, expected)
    assert result.values.sharding == placed.values
    assert first.values.is_deleted() == bool(donate)
    assert len(traces) == 1


def test_shard_map(field, mesh):
    step = jax.shard_map(
        advance, mesh=mesh, in_specs=(specs(field),), out_specs=specs(field)
    )
    placed = jax.device_put(field, shardings(field, mesh))
    assert_equal(step(placed), advance(field))
    assert_equal(jax.jit(step)(placed), advance(field))


@pytest.mark.parametrize("cls", [P, Lazy])
def test_a_sharded_batch_of_enums(cls, mesh):
    lanes = jax.device_put(jnp.arange(8), jax.NamedSharding(mesh, jax.P("x")))
    with jax.set_mesh(mesh):
        phases = jax.jit(lambda lanes: cls.where(lanes < 3, cls.A, cls.B))(lanes)
    assert phases.value.sharding == lanes.sharding
    assert tree.unstack(phases)[3] == cls.B
    assert phases.tolist() == [cls.A] * 3 + [cls.B] * 5


def test_a_member_first_used_under_a_mesh_is_not_tied_to_it(mesh):
    fresh = lw.Enum("Fresh", "A B")
    with jax.set_mesh(mesh):
        assert jax.jit(lambda p: p)(fresh.B) is fresh.B
    other = jax.device_put(1.0, jax.devices()[2])
    assert jax.jit(lambda p, x: p.value + x)(fresh.B, other) == 2


def test_ravel_keeps_leaves_on_their_devices(field, mesh, monkeypatch):
    counts = jax.device_put(jnp.arange(8), jax.NamedSharding(mesh, jax.P("x")))
    original = A(jax.device_put(field, shardings(field, mesh)), [counts, np.ones(2, "f4")])
    # A transfer guard sees no transfer on the CPU, so watch what NumPy is given.
    real, gathered = np.asarray, []
    monkeypatch.setattr(
        np, "asarray", lambda x, *a, **k: gathered.append(x) or real(x, *a, **k)
    )
    vector, structure = lw.ravel(original)
    result = structure.unravel(vector)
    monkeypatch.undo()
    assert not [x for x in gathered if isinstance(x, jax.Array) and x.ndim]
    assert vector.sharding.device_set == set(mesh.devices.flat)
    for each in (
        result,
        structure.unravel(np.asarray(vector)),
        jax.jit(structure.unravel)(vector),
    ):
        assert_equal(each, original)
        assert each.x.values.sharding.is_equivalent_to(original.x.values.sharding, 2)
        assert each.s[0].sharding.is_equivalent_to(counts.sharding, 1)
    batch = structure.unravel(np.stack([vector] * 3))
    assert batch.x.values.sharding.spec == jax.P(None, "x")


def test_ravel_and_pack_inside_jit(field, mesh):
    placed = jax.device_put(field, shardings(field, mesh))
    assert jax.jit(lambda f: lw.ravel(f)[0])(placed).tolist() == lw.ravel(field)[0].tolist()
    assert_equal(jax.jit(lw.pack)(placed).unpack(), field)
    assert_equal(lw.pack(placed).unpack(), field)


def test_many_sharded_leaves_are_unraveled_and_fitted(mesh):
    split = jax.NamedSharding(mesh, jax.P("x"))
    leaves = [jax.device_put(np.arange(4.0) + 4 * index, split) for index in range(30)]
    vector, structure = lw.ravel(leaves)
    assert_equal(structure.unravel(vector), leaves)
    with jax.set_mesh(mesh):
        assert_equal(structure.unravel(vector), leaves)
    fit = minimize(lambda p: sum(jnp.sum((leaf - 1) ** 2) for leaf in p), leaves)
    np.testing.assert_allclose(fit.params, 1, atol=1e-3)
    assert {leaf.sharding for leaf in fit.params} == {split}


def test_leaves_on_different_devices_go_back_to_them():
    leaves = [jax.device_put(jnp.ones(2), device) for device in jax.devices()[:3]]
    vector, structure = lw.ravel(leaves)
    assert [leaf.devices() for leaf in structure.unravel(vector)] == [
        leaf.devices() for leaf in leaves
    ]


def test_a_fit_gives_shardings_back(mesh):
    start = jax.device_put(jnp.zeros(4), jax.NamedSharding(mesh, jax.P("x")))
    fit = minimize(lambda p, target: jnp.sum((p - target) ** 2), start, (start + 2,))
    assert fit.params.sharding == start.sharding
    np.testing.assert_allclose(fit.params, 2, atol=1e-4)


SOLVER = """
import sys
import jax, jax.numpy as jnp, numpy as np

port, count, rank = map(int, sys.argv[1:])
jax.config.update("jax_num_cpu_devices", 4 // count)
if count > 1:
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, count, rank, initialization_timeout=120, coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )

import leafwise as lw
from examples.newton import Phase, square_root

mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
sharded, whole = jax.NamedSharding(mesh, jax.P("x")), jax.NamedSharding(mesh, jax.P())
numbers = np.array([1, 2, 1e6, -1, 9, 5, 7, 1e-4], "f4")
lanes = jax.make_array_from_callback((8,), sharded, lambda index: numbers[index])
state = jax.jit(jax.vmap(square_root), out_shardings=sharded)(lanes)
assert state.x.is_fully_addressable == (count == 1)
assert count == 1 or "<distributed>" in repr(state)

vector, structure = lw.ravel(state)
state = structure.unravel(vector)
assert state.x.sharding == sharded
state, fourth = jax.jit(lambda s: (s, s.phase[3]), out_shardings=whole)(state)
print("RESULT", state.x.tolist(), state.steps.tolist(), state.phase, fourth is Phase.DIVERGED)
"""


def test_two_processes_match_one():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def solve(count, rank):
        printed = run_python(
            SOLVER, port, count, rank, env={"JAX_PLATFORMS": "cpu"}, timeout=180
        )
        return printed.partition("RESULT")[2].splitlines()[0]

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(solve, [2, 2], [0, 1]))
    assert results == [solve(1, 0)] * 2
    assert results[0].endswith("True")
