import pytest

from tests.support import run_python

pytest.importorskip("cloudpickle")

MAIN = """
    import pathlib, pickle, sys
    import cloudpickle
    import leafwise as lw

    @lw.filter_jit(keep_unused=True, donate_argnames="x")
    def power(x, n):
        return x * power(x, n - 1) if n else 1.0

    @lw.filter_jit
    @lw.filter_grad
    def slope(x):
        return x**2

    @lw.filter_vmap(in_axes=1)
    def columns(x):
        return x.sum()

    class Plain:
        @lw.filter_jit
        def triple(self, x):
            return 3 * x

    for function in (power, slope, columns, Plain.triple):
        assert pickle.loads(pickle.dumps(function)) is function
    local = lw.filter_jit(lambda x: x + 1, inline=True)
    both = lw.filter_value_and_grad(lambda x: x**3)
    functions = power, slope, Plain().triple, local, both, columns
    pathlib.Path(sys.argv[1]).write_bytes(cloudpickle.dumps(functions))
"""

WORKER = """
    import pathlib, pickle, sys
    import jax.numpy as jnp
    import leafwise as lw

    stored = pathlib.Path(sys.argv[1]).read_bytes()
    power, slope, triple, local, both, columns = pickle.loads(stored)
    assert lw.filter_jit(columns)(jnp.ones((2, 3))).tolist() == [2, 2, 2]
    x = jnp.float32(2)
    print(slope(x), triple(x), local(x), both(x)[1], power(x, 3), x.is_deleted(), power)
"""


def test_functions_of_main_reach_a_fresh_process(tmp_path):
    run_python(MAIN, tmp_path / "functions")
    printed = run_python(WORKER, tmp_path / "functions")
    assert printed == "4.0 6.0 3.0 12.0 8.0 True filter_jit('power')\n"
