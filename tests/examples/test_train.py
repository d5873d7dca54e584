import jax
import jax.numpy as jnp

from examples import train
from tests.support import counted


def test_main_learns_and_never_retraces(caplog):
    state = train.main()
    x = jnp.linspace(-3, 3, 50)[:, None]
    assert train.loss(state.layers, x, jnp.sin(x)) < 1e-2
    assert state.steps == 500
    assert caplog.messages == []


def test_plain_jit_traces_once_too():
    step, traces = counted(train.step.__wrapped__)
    state, x = train.initial_state(jax.random.key(0)), jnp.ones((4, 1))
    for _ in range(3):
        state = step(state, x, x)
    assert len(traces) == 1
