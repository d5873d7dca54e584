"""A training run with an enum phase, a key and Adam's state."""

import os
import pathlib
import signal
import sys

import jax
import jax.numpy as jnp
import optax

import leafwise as lw
from leafwise import checkpoint

NAMES = "state", "state.safetensors"
OPTIMIZER = optax.adam(0.1)


@lw.frozen
class State:
    w: jax.Array
    moments: object
    key: jax.Array
    phase: lw.Enum
    step: int = 0


def start(phases):
    w = jnp.ones(5)
    return State(w, OPTIMIZER.init(w), jax.random.key(0), phases.WARMUP)


@jax.jit
def train(s):
    phases = type(s.phase)
    key, noise = jax.random.split(s.key)
    size = s.phase.lookup({phases.WARMUP: 0.1}, default=1.0)
    gradient = size * (s.w - jax.random.normal(noise, s.w.shape))
    update, moments = OPTIMIZER.update(gradient, s.moments)
    phase = phases.where(s.step == 3, phases.TRAIN, s.phase)
    return State(s.w + update, moments, key, phase, s.step + 1)


def run(state, until, folder=None):
    """Train, and save step 7 in `folder`."""
    while int(state.step) < until:
        state = train(state)
        for name in NAMES if folder and int(state.step) == 7 else ():
            checkpoint.save(folder / name, state)
    return state


def ending(state):
    """Give the step of `state`, and the bits that a run from there ends with."""
    end = run(state, 12)
    leaves = jax.tree.leaves(lw.replace(end, key=jax.random.key_data(end.key)))
    return int(state.step), "".join(leaf.tobytes().hex() for leaf in leaves)


if __name__ == "__main__":
    folder, Phase = pathlib.Path(sys.argv[1]), lw.Enum("Phase", sys.argv[2])
    if not (folder / "state").exists():
        run(start(Phase), 9, folder)
        os.kill(os.getpid(), signal.SIGKILL)
    print(*ending(start(Phase)))
    print(*ending(checkpoint.load(folder / "state", jax.eval_shape(lambda: start(Phase)))))
    print(*ending(checkpoint.load(folder / "state.safetensors")))
