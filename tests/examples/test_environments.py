import inspect

import jax
import numpy as np
import pytest

import leafwise as lw
from examples import environments
from examples.environments import Phase, Replay
from leafwise import tree

KEYS = jax.random.split(jax.random.key(0), 4)


def flight(key):
    """Yield one environment's transitions, with plain floats, strings and branches."""
    while True:
        key, start = jax.random.split(key)
        position = float(jax.random.uniform(start, minval=1.0, maxval=2.0))
        phase, steps = "CRUISING", 0
        while phase in ("CRUISING", "APPROACHING"):
            key, gust = jax.random.split(key)
            action = -np.sign(position) * (0.5 if phase == "CRUISING" else 0.125)
            before, steps = position, steps + 1
            position += action + 0.4 * float(jax.random.normal(gust))
            if abs(position) < 0.125:
                phase, reward = "LANDED", 10
            elif abs(position) > 2:
                phase, reward = "CRASHED", -10
            elif steps == 6:
                phase, reward = "TIMED_OUT", -1
            else:
                phase, reward = "APPROACHING" if abs(position) < 0.5 else "CRUISING", -1
            yield before, action, reward, phase


def collected(capacity, steps):
    drones = lw.filter_vmap(environments.reset)(KEYS)
    return environments.collect(drones, Replay.empty(capacity), steps)[1]


def test_the_buffer_holds_what_plain_loops_give():
    capacity, steps = 150, 50
    flights, expected = list(map(flight, KEYS)), [None] * capacity
    for number in range(steps * len(KEYS)):
        expected[number % capacity] = next(flights[number % len(KEYS)])
    assert {row[3] for row in expected} == {phase.name for phase in Phase}
    rows = tree.unstack(collected(capacity, steps).rows)
    for row, (*numbers, outcome) in zip(rows, expected, strict=True):
        assert row.outcome is Phase[outcome]
        found = list(map(float, (row.position, row.action, row.reward)))
        assert found == pytest.approx(numbers, abs=1e-5)


def test_samples_come_from_the_filled_rows():
    replay = collected(20, 2)
    samples = tree.unstack(replay.sample(jax.random.key(1), 100))
    filled = tree.unstack(replay.rows)[:8]
    assert {filled.index(sample) for sample in samples} == set(range(8))


def test_it_runs_without_mapping_over_leaves(capsys):
    environments.main()
    assert "LANDED" in capsys.readouterr().out
    assert "tree.map" not in inspect.getsource(environments)


@pytest.mark.parametrize(
    "kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit]
)
def test_environments_that_are_split_over_devices_give_the_same_buffer(kind):
    expected = collected(20, 8)
    mesh = jax.make_mesh((4,), ("x",), axis_types=(kind,))
    with jax.set_mesh(mesh):
        drones = lw.filter_vmap(environments.reset)(jax.device_put(KEYS, jax.P("x")))
        drones, replay = environments.collect(drones, Replay.empty(20), 8)
    assert replay.rows.outcome.tolist() == expected.rows.outcome.tolist()
    np.testing.assert_allclose(replay.rows.position, expected.rows.position, atol=1e-5)
    assert drones.position.addressable_shards[0].data.shape == (1,)
