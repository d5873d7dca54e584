"""cattrs and tyro configure a class as they do any attrs class."""

import jax
import jax.numpy as jnp
import pytest

import leafwise as lw


@lw.frozen
class Schedule:
    rate: float = 0.1
    steps: int = lw.static(default=100)


@lw.define
class Run:
    name: str = lw.static()
    schedule: Schedule = Schedule()
    widths: tuple[int, ...] = lw.static(default=(8, 8))
    noise: float = lw.auto(default=0.0)

    replace = lw.replace


EXPECTED = Run("a", Schedule(0.5, 7), (4, 2))


def test_cattrs():
    cattrs = pytest.importorskip("cattrs")
    stored = {"name": "a", "schedule": {"rate": "0.5", "steps": 7}, "widths": [4, 2]}
    run = cattrs.structure(stored, Run)
    assert run == EXPECTED
    assert jax.tree.leaves(run) == [0.5]
    assert cattrs.structure(cattrs.unstructure(run), Run) == run


def test_cattrs_with_a_hook_for_arrays():
    @lw.frozen
    class Prior:
        mean: jax.Array = lw.array(default=0.0)
        scale: jax.Array = lw.array(default=1.0)

    converter = pytest.importorskip("cattrs").Converter()
    converter.register_structure_hook(jax.Array, lambda value, _: jnp.asarray(value))
    assert converter.structure({"mean": [1.0, 2.0]}, Prior) == Prior(jnp.array([1.0, 2.0]))


def test_tyro():
    line = "--name a --schedule.rate 0.5 --schedule.steps 7 --widths 4 2"
    assert pytest.importorskip("tyro").cli(Run, args=line.split()) == EXPECTED


def test_replace_serves_as_a_method():
    halve = jax.jit(lambda run: run.replace(schedule=Schedule(run.schedule.rate / 2, 7)))
    assert halve(EXPECTED) == Run("a", Schedule(0.25, 7), (4, 2))
    assert EXPECTED.replace(name="b").name == "b"
    with pytest.raises(TypeError, match="no field 'nam'"):
        EXPECTED.replace(nam="b")
