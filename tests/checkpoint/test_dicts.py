import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import leafwise as lw
from leafwise import checkpoint
from tests.checkpoint.trees import assert_same, traceable, x
from tests.support import A, P, S


@lw.frozen
class Linear:
    weight: jax.Array
    bias: jax.Array


def test_names_are_torchs():
    tree = {"layers": [A(x(1), [x(2), "relu"])], "a.b": S(P.B, "m"), "step": 3, "no": None}
    arrays = checkpoint.to_dict(tree)
    assert {name: array.tolist() for name, array in arrays.items()} == {
        "layers.0.x": [1, 1],
        "layers.0.s.0": [2, 2],
        "a.b.x": 1,
        "step": 3,
    }


def test_a_dict_gives_the_tree_back():
    assert_same(
        checkpoint.from_dict(traceable(0), checkpoint.to_dict(traceable(1))), traceable(1)
    )


def test_from_dict_checks_and_copies():
    like = Linear(x(0), x(0))
    arrays = {"weight": np.ones(64, np.float32)[:2], "b": np.ones(2)}
    with pytest.raises(ValueError, match=r"(?s)bias: saved nothing.*b: saved float64"):
        checkpoint.from_dict(like, arrays)
    loaded = checkpoint.from_dict(like, arrays, only=lambda m: m.weight)
    arrays["weight"] += 1
    assert_same(loaded, Linear(x(1), x(0)))
    with pytest.raises(TypeError, match=r"layer is a dict.*flat"):
        checkpoint.from_dict(like, {"layer": arrays})


def test_a_plain_file_without_like_is_a_flat_dict(file):
    safetensors.numpy.save_file({"a.w": np.ones(2, "float32"), "n": np.array(2**40)}, file)
    assert_same(checkpoint.load(file), {"a.w": x(1), "n": np.array(2**40)})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_weights_of_a_torch_model(dtype, file):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    model = torch.nn.Sequential(
        torch.nn.Linear(3, 2), torch.nn.Tanh(), torch.nn.Linear(2, 1)
    )
    model.to(getattr(torch, dtype))
    save_file(model.state_dict(), file)
    like = [Linear(jnp.zeros((n - 1, n), dtype), jnp.zeros(n - 1, dtype)) for n in (3, 2)]
    from_file = checkpoint.load(file, like, rename={"2": "1"})
    in_memory = checkpoint.from_dict(
        like, dict(model.named_parameters()), rename={"2": "1"}
    )
    assert_same(from_file, in_memory)
    assert from_file[1].weight.tolist() == model[2].weight.tolist()
    assert from_file[0].bias.tolist() == model[0].bias.tolist()


def test_the_missing_name_of_tied_weights_gets_a_repair_that_works(file):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_model

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    save_model(model, file)
    like = [Linear(jnp.zeros((2, 2)), x(0))] * 2
    with pytest.raises(ValueError, match=r"(?s)1\.weight: saved nothing.*tied.*from_dict"):
        checkpoint.load(file, like)
    arrays = checkpoint.load(file)
    loaded = checkpoint.from_dict(like, arrays | {"1.weight": arrays["0.weight"]})
    assert loaded[1].weight.tolist() == model[1].weight.tolist()


def test_a_foreign_counter_is_narrowed_only_if_it_fits():
    like = {"count": jnp.zeros((), int), "p": 0.5}
    only = lw.tree.find(jax.Array)
    loaded = checkpoint.from_dict(like, {"count": np.int64(7)}, only=only)
    assert lw.tree.diff(loaded, {"count": jnp.int32(7), "p": 0.5}) == []
    with pytest.raises(ValueError, match="count holds an integer that int32 can't"):
        checkpoint.from_dict(like, {"count": np.int64(2**31)}, only=only)
    with pytest.raises(TypeError, match="Give the tree first"):
        checkpoint.from_dict({}, [like])
