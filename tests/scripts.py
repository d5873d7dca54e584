"""Run a script in a process of its own, without waiting for JAX's import each time."""

import multiprocessing
import os
import runpy
import sys

# The server imports no part of leafwise and starts no backend, so each script does both.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["jax", "scipy.optimize", "scipy.stats", "equinox", "optax"]
)


def _run(script):
    os.chdir(script.parent)
    for stream, suffix in (sys.stdout, ".out"), (sys.stderr, ".err"):
        with script.with_suffix(suffix).open("w") as file:
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = [str(script)]
    runpy.run_path(str(script), run_name="__main__")


def run_script(script):
    """Give the exit code of a script, what it printed, and its errors."""
    process = _context.Process(target=_run, args=(script,))
    process.start()
    process.join()
    out, err = script.with_suffix(".out"), script.with_suffix(".err")
    return process.exitcode, out.read_text(), err.read_text()
