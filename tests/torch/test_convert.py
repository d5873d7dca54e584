import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from tests.support import paths

torch = pytest.importorskip("torch")

from leafwise.torch import to_jax, to_torch  # noqa: E402
from tests.torch import classes as c  # noqa: E402
from tests.torch.classes import Phase  # noqa: E402


def test_a_round_trip_keeps_classes_statics_enums_and_roles():
    x = jnp.arange(3.0)
    tree = {
        "z": c.Outer(x, c.Inner(x, np.ones(2)), {"b": [x, "relu"], "a": None}, (1.0, True)),
        "a": [c.Machine(x, Phase.RUN), Phase(jnp.array([0, 1])), 1.5, None],
        "f": lw.partial(jnp.add, x),
    }
    there = to_torch(tree)
    assert list(there) == ["z", "a", "f"]
    assert isinstance(there["z"].extra["b"][0], torch.Tensor)
    assert isinstance(there["f"].args[0], torch.Tensor)
    assert isinstance(there["z"].inner.scale, np.ndarray)
    assert there["a"][0].phase is Phase.RUN
    assert there["a"][1].value.dtype == torch.int32
    assert paths(there) == paths(tree)
    back = to_jax(there)
    assert jax.tree.structure(back) == jax.tree.structure(tree)
    assert lw.tree.equal(back, tree)


def test_classes_from_the_torch_side_convert_without_registration():
    t = torch.ones(2)
    tree = c.outer(extra=[t, "relu"]), c.Record(t), c.Bag(k=t), collections.deque([t])
    outer, record, bag, queue = to_jax(tree)
    arrays = outer.x, outer.inner.w, outer.extra[0], record.x, bag["k"], queue[0]
    assert all(isinstance(array, jax.Array) for array in arrays)
    assert list(map(type, (record, bag, queue))) == [c.Record, c.Bag, collections.deque]
    assert paths(outer) == [".x", ".inner.w", ".extra[0]"]
    assert isinstance(tree[0].x, torch.Tensor)


def test_a_pinned_role_survives():
    axes = jax.tree.map(lambda _: 0, c.Outer(1, c.Inner(1), jnp.ones(1)))
    assert jax.tree.structure(to_jax(to_torch(axes))) == jax.tree.structure(axes)


def test_memory_is_shared():
    array, tensor, host = jnp.ones(64), torch.ones(8, 8).T, np.ones(3)
    assert to_torch(array).data_ptr() == array.unsafe_buffer_pointer()
    assert to_jax(tensor).unsafe_buffer_pointer() == tensor.data_ptr()
    assert to_torch(host).data_ptr() == host.ctypes.data


@pytest.mark.parametrize("name", ["bool", "uint8", "int32", "bfloat16", "complex64"])
def test_dtypes_are_kept(name):
    array = jnp.arange(3).astype(name)
    for tensor in to_torch([array, np.asarray(array)]):
        assert tensor.dtype == getattr(torch, name)
        assert lw.tree.equal(to_jax(tensor), array)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(12.0).reshape(3, 4)[:, ::2],
        torch.arange(12.0)[1:],
        torch.arange(24.0).reshape(2, 3, 4).permute(1, 2, 0),
        torch.ones(1).expand(3),
        torch.ones(0, 2),
        torch.tensor(1j).conj(),
        torch.nn.Parameter(torch.ones(2)),
    ],
)
def test_any_tensor_layout(tensor):
    assert to_jax(tensor).tolist() == tensor.tolist()


@pytest.mark.parametrize(
    "array",
    [np.arange(3)[::-1], np.broadcast_to(1.0, 3), np.arange(3, dtype=">i4"), np.float64(2)],
)
def test_any_numpy_layout(array):
    assert to_torch(array).tolist() == array.tolist()


@pytest.mark.parametrize(
    "wide", [torch.arange(2), torch.ones(2, dtype=torch.float64), np.ones(2, complex)]
)
def test_narrowing_is_refused_by_path(wide):
    tree = {"state": c.outer(extra=["relu", wide])}
    with pytest.raises(
        TypeError, match=r"\['state'\]\.extra\[1\]\. JAX would narrow .*x64"
    ):
        to_jax(tree)
    with jax.enable_x64(True):
        assert to_jax(tree)["state"].extra[1].dtype.itemsize == wide.dtype.itemsize


def test_what_cannot_cross_is_refused_by_path():
    with pytest.raises(TypeError, match=r"at \.w\. .*key_data"):
        to_torch(c.Inner(jax.random.key(0)))
    with pytest.raises(TypeError, match=r"at \[0\]\. It is traced"):
        jax.jit(to_torch)([1.0])
    sharding = jax.NamedSharding(jax.make_mesh((2,), "x"), jax.P("x"))
    with pytest.raises(TypeError, match=r"at the root\. It is on several devices"):
        to_torch(jax.device_put(jnp.ones(2), sharding))
    with pytest.raises(TypeError, match=r"at \[0\]\. .*to_dense"):
        to_jax([torch.eye(2).to_sparse()])
    with pytest.raises(TypeError, match=r"at \[0\]\. .*mask"):
        to_torch([np.ma.ones(2)])
    with pytest.raises(lw.tree.StaticFieldError, match=r"Inner\.scale"):
        to_jax(c.Inner(0, torch.ones(1)))
    cycle = []
    cycle.append(cycle)
    with pytest.raises(ValueError, match="cycle"):
        to_jax(cycle)


def test_an_enum_compares_with_a_tensor_by_value():
    phase = lw.Enum("Phase", "START DONE")
    assert (torch.tensor([0, 1]) == phase.DONE).tolist() == [False, True]


@pytest.mark.parametrize("make", [lambda: torch.ones(8, 8), lambda: torch.ones(8, 8).T])
def test_a_cpu_tensor_goes_to_the_default_device(make):
    device = jax.devices()[1]
    with jax.default_device(device):
        array = to_jax(make())
        assert not array.committed
        assert array.devices() == jax.jit(jnp.sin)(array).devices() == {device}


def test_a_shared_tensor_follows_the_other_arguments():
    tensor, placed = torch.ones(64), jax.device_put(1.0, jax.devices()[1])
    array = to_jax(tensor)
    assert array.unsafe_buffer_pointer() == tensor.data_ptr()
    assert (array + placed).devices() == placed.devices()
    del tensor
    assert array.sum() == 64
