import gc
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

# Several devices, for the sharding tests. This must precede the first array.
jax.config.update("jax_num_cpu_devices", 4)
os.environ.setdefault("MPLBACKEND", "Agg")
# Idle BLAS threads spin, and would take the cores from the other workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _skip_old_objects():
    # Each full collection would walk every library and every trace of earlier modules.
    gc.collect()
    gc.freeze()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
