import jax
import jax.numpy as jnp
import pytest

from examples import newton
from examples.newton import Phase
from leafwise import tree
from leafwise.testing import assert_equal


def test_one_solve_gives_a_member(capsys):
    newton.main()
    assert "sqrt(2) = 1.414214" in capsys.readouterr().out
    assert newton.square_root(9.0).phase is Phase.CONVERGED


def test_lanes_finish_at_different_times_as_they_would_alone():
    numbers = jnp.array([1.0, 2.0, 1e6, -1.0, -2.0])
    batch = jax.vmap(newton.square_root)(numbers)
    assert batch.phase.tolist() == [Phase.CONVERGED] * 3 + [
        Phase.DIVERGED,
        Phase.OUT_OF_STEPS,
    ]
    assert batch.x[2] == pytest.approx(1000)
    assert len(set(batch.steps.tolist())) == 5
    assert_equal(
        tree.unstack(batch)[:4], list(map(newton.square_root, numbers[:4])), rtol=1e-6
    )
