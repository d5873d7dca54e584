"""Measure contenders, each in a process of its own, taking turns."""

import dataclasses
import gc
import multiprocessing
import os
import pathlib
import re
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_ROUND_SECONDS = 0.02
_ALL_ROUNDS_SECONDS = 4
_STATUS = pathlib.Path("/proc/self/status")

# Idle BLAS threads spin, and would take a core from XLA or from the next contender.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

# Forking from a server spares each process the imports; the server starts no backend.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["benchmarks.cases"])


class Job(NamedTuple):
    """What is timed, and how to read its result."""

    run: Callable[[], Any]
    answer: Callable[[Any], list[Any]] = lambda result: [result]
    """Turns the first result into a list of trees of numbers, which a peer's must match."""


Setup = Callable[[], Job]


@dataclasses.dataclass
class Sample:
    """The measurements of one contender, in seconds and bytes."""

    first: float
    peak: float | None
    """The most memory that the process held during the first call."""
    added: float | None
    """How much of that the first call added."""
    answer: list[np.ndarray]
    rounds: list[float] = dataclasses.field(default_factory=list)

    @property
    def warm(self) -> float | None:
        return statistics.median(self.rounds) if self.rounds else None


def _memory(field: str) -> float | None:
    """Give the resident memory `VmRSS`, or its peak `VmHWM`. Only Linux tells."""
    if not _STATUS.exists():
        return None
    return 1024.0 * int(re.findall(rf"{field}:\s*(\d+)", _STATUS.read_text())[0])


def _serve(pipe: Any, setup: Setup) -> None:
    jax.jit(lambda x: x * 2 + 1)(jnp.ones(11)).block_until_ready()  # Start the compiler.
    job = setup()
    gc.collect()
    if _STATUS.exists():
        _STATUS.with_name("clear_refs").write_text("5")  # Reset the peak.
    before, start = _memory("VmRSS"), time.perf_counter()
    result = job.run()
    first, peak = time.perf_counter() - start, _memory("VmHWM")
    answer = [
        np.concatenate([np.asarray(x, float) for x in jax.tree.leaves(part)], axis=None)
        for part in job.answer(result)
    ]
    pipe.send(Sample(first, peak, peak and before and peak - before, answer))
    pipe.recv()
    if hasattr(os, "sched_setaffinity"):
        # Cores differ in speed from moment to moment. This moves only the calling thread.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    timer, calls = timeit.Timer(job.run), 1
    while (seconds := timer.timeit(calls)) < _ROUND_SECONDS:
        calls *= 2
    while True:
        pipe.send(seconds / calls)
        pipe.recv()
        seconds = timer.timeit(calls)


def measure(setups: dict[str, Setup], rounds: int) -> dict[str, Sample]:
    """Time each first call alone. Then let the contenders take up to `rounds` turns."""
    samples, pipes, processes = {}, {}, []
    try:
        for name, setup in setups.items():
            pipes[name], theirs = _context.Pipe()
            processes.append(_context.Process(target=_serve, args=(theirs, setup)))
            processes[-1].start()
            theirs.close()
            samples[name] = pipes[name].recv()
        start = time.perf_counter()
        for turn in range(rounds):
            for name in list(pipes)[:: 1 if turn % 2 else -1]:
                pipes[name].send(None)
                samples[name].rounds.append(pipes[name].recv())
            if time.perf_counter() - start > _ALL_ROUNDS_SECONDS:
                break
    except EOFError:
        raise RuntimeError(f"The process of {name} ended without a result.") from None
    finally:
        for process in processes:
            process.kill()
            process.join()
    return samples


def check(ours: Sample, theirs: Sample, peer: str, tolerance: float) -> None:
    """Refuse an answer with a part further from the peer's than `tolerance` times its norm."""
    for n, (a, b) in enumerate(zip(ours.answer, theirs.answer, strict=True)):
        error = np.linalg.norm(a - b) if a.shape == b.shape else np.inf
        if not error <= tolerance * np.linalg.norm(b):
            raise RuntimeError(f"Part {n} of the answer is {a}, but {peer} gives {b}.")
