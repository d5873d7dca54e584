"""Checkpoints, beside plain safetensors and Orbax on a dict of the same arrays."""

import pathlib
import tempfile
from typing import Any

import jax
import numpy as np

from benchmarks.harness import Job
from benchmarks.libraries import OURS

SAFETENSORS, ORBAX = "safetensors", "Orbax"


def checkpoint(library: str, count: int, *, kind: str, action: str, floats: int) -> Job:
    # Importing Orbax starts threads, which the server that forks the contenders must not have.
    import orbax.checkpoint as ocp
    import safetensors.flax

    import leafwise.checkpoint

    rng = np.random.default_rng(0)
    arrays = {
        f"layers.{n}.weight": jax.device_put(rng.random(floats, np.float32))
        for n in range(count)
    }
    like = jax.eval_shape(lambda: arrays)
    folder = pathlib.Path(tempfile.gettempdir()) / "leafwise-benchmark" / library
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / ("state.safetensors" if kind == SAFETENSORS else "state")

    def save() -> None:
        if library == OURS:
            leafwise.checkpoint.save(path, arrays)
        elif library == SAFETENSORS:
            safetensors.flax.save_file(
                dict(arrays), path
            )  # It overwrites the dict's values.
        else:
            with ocp.StandardCheckpointer() as checkpointer:
                checkpointer.save(path, arrays, force=True)

    def load() -> Any:
        if library == OURS:
            return jax.block_until_ready(leafwise.checkpoint.load(path, like))
        if library == SAFETENSORS:
            return jax.block_until_ready(safetensors.flax.load_file(path))
        with ocp.StandardCheckpointer() as checkpointer:
            return jax.block_until_ready(checkpointer.restore(path, arrays))

    def answer(_: Any) -> list[Any]:
        return [{name: np.asarray(array)[:4].copy() for name, array in load().items()}]

    if action == "load":
        save()
    return Job(save if action == "save" else load, answer)
