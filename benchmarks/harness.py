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
from typing import Any

import jax
import jax.numpy as jnp

Work = Callable[[], Any]
Setup = Callable[[int], Work]

_ROUNDS = 21
_ROUND_SECONDS = 0.03
_STATUS = pathlib.Path("/proc/self/status")

# Forking from a server spares each process the imports; the server starts no backend.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["benchmarks.cases"])


@dataclasses.dataclass
class Sample:
    """One contender at one size. Times are in seconds, and `None` past the limit."""

    first: float | None = None
    peak: float | None = None
    """Growth of the process's peak memory during the first call, in bytes."""
    rounds: list[float] = dataclasses.field(default_factory=list)

    @property
    def warm(self) -> float | None:
        return statistics.median(self.rounds) if self.rounds else None


def memory(field: str = "VmRSS") -> float | None:
    """Give the resident memory, or its peak `VmHWM`. Only Linux tells."""
    if not _STATUS.exists():
        return None
    return 1024.0 * int(re.findall(rf"{field}:\s*(\d+)", _STATUS.read_text())[0])


def _serve(pipe: Any, setup: Setup, size: int) -> None:
    jax.jit(lambda x: x * 2 + 1)(jnp.ones(11)).block_until_ready()  # Start the compiler.
    work = setup(size)
    gc.collect()
    if _STATUS.exists():
        _STATUS.with_name("clear_refs").write_text("5")  # Reset the peak.
    pipe.send(None)
    before, start = memory(), time.perf_counter()
    work()
    first, peak = time.perf_counter() - start, memory("VmHWM")
    pipe.send((first, peak and before and peak - before))
    if hasattr(os, "sched_setaffinity"):
        # Cores differ in speed from moment to moment. This moves only the calling thread.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    timer, calls = timeit.Timer(work), 1
    while timer.timeit(calls) < _ROUND_SECONDS:
        calls *= 2
    pipe.send(None)
    while pipe.recv():
        pipe.send(timer.timeit(calls) / calls)


def measure(setups: dict[str, Setup], size: int, limit: float) -> dict[str, Sample]:
    """Time each first call alone, for `limit` seconds at most, then interleave the rest."""
    samples, pipes, processes = {name: Sample() for name in setups}, {}, []
    try:
        for name, setup in setups.items():
            pipe, theirs = _context.Pipe()
            processes.append(_context.Process(target=_serve, args=(theirs, setup, size)))
            processes[-1].start()
            theirs.close()
            pipe.recv()
            if not pipe.poll(limit):
                processes[-1].kill()
                continue
            samples[name].first, samples[name].peak = pipe.recv()
            pipe.recv()
            pipes[name] = pipe
        for turn in range(_ROUNDS):
            for name in list(pipes)[:: 1 if turn % 2 else -1]:
                pipes[name].send(True)
                samples[name].rounds.append(pipes[name].recv())
            if turn >= 4 and sum(sum(sample.rounds) for sample in samples.values()) > 25:
                break
    finally:
        for process in processes:
            process.kill()
            process.join()
    return samples


def in_new_process(function: Callable[[], Any]) -> Any:
    """Give the result of `function`, computed in a process of its own."""
    with _context.Pool(1) as pool:
        return pool.apply(function)
