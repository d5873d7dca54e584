"""What the rules cost: a call beside its plainest form, and a job beside a tenth of its size."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Job
from benchmarks.libraries import OURS
from benchmarks.libraries import leafwise as lw

INT32, STRING, TENTH = "an int32 array", "a static string", "a tenth of the size"
JITS = {"jax.jit": jax.jit, "filter_jit": lw.filter_jit}


class Phase(lw.Enum):
    """A member to pass."""

    RUNNING = enum.auto()
    DONE = enum.auto()


@lw.frozen
class State:
    """One array and one static value."""

    x: jax.Array
    settings: object = lw.static(default="m")


class Settings:
    """A plain object of numbers and strings."""

    def __init__(self, size: int) -> None:
        vars(self).update({f"a{n}": (n, 0.5 * n, str(n))[n % 3] for n in range(size)})


def table(megabytes: int) -> np.ndarray:
    values = np.ones(megabytes * 10**6 // 8)
    values.flags.writeable = False
    return values


def member_call(library: str, _: int) -> Job:
    identity = jax.jit(lambda value: value)
    if library == OURS:  # A member has waited for its value already.
        return Job(lambda: identity(Phase.DONE))
    value = jnp.int32(1)
    return Job(lambda: identity(value).block_until_ready())


def static_call(library: str, size: int, *, make: Any, jit: str) -> Job:
    state = State(jnp.ones(3), make(size) if library == OURS else "m")
    double = JITS[jit](lambda state: 2 * state.x)
    return Job(lambda: double(state).block_until_ready())


def _scaled(library: str, size: int) -> int:
    return size if library == OURS else size // 10


def stack(library: str, size: int) -> Job:
    rows = [State(jnp.full(3, 1.0 * n)) for n in range(_scaled(library, size))]
    return Job(lambda: jax.block_until_ready(lw.tree.stack(rows)), lambda b: [b.x[:2]])


def update(library: str, size: int) -> Job:
    layers = [State(1.0 * n) for n in range(_scaled(library, size))]

    def run() -> Any:
        return lw.tree.update(
            layers, lambda ls: [each.x for each in ls], [7.0] * len(layers)
        )

    return Job(run, lambda result: [result[-2:]])


def define_enum(library: str, size: int) -> Job:
    names = [f"M{n}" for n in range(_scaled(library, size))]
    return Job(lambda: lw.Enum("Many", names), lambda cls: [cls.M1.value])


def many_members(library: str, size: int) -> Job:
    members, first = [Phase.DONE] * _scaled(library, size), jax.jit(lambda ms: ms[0].value)
    return Job(lambda: first(members).block_until_ready())
