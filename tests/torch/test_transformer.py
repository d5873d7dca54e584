import dataclasses

import pytest

import leafwise as lw

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from transformers.modeling_outputs import BaseModelOutput  # noqa: E402

from leafwise.torch import (  # noqa: E402
    make_flattening_function_for_dataclass,
    registered,
    to_jax,
    to_torch,
)
from tests.torch.classes import assert_same  # noqa: E402

WIDTH, HEADS = 16, 2


@lw.frozen
class Cache:
    keys: torch.Tensor
    values: torch.Tensor
    heads: int = lw.static(default=HEADS)

    def extended(self, keys, values):
        joined = torch.cat([self.keys, keys], 2), torch.cat([self.values, values], 2)
        return Cache(*joined, self.heads)


@lw.define
class Result:
    cache: Cache
    output: BaseModelOutput = lw.auto()


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.qkv = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.out = torch.nn.Linear(WIDTH, WIDTH)
        self.mlp = torch.nn.Sequential(
            torch.nn.LayerNorm(WIDTH),
            torch.nn.Linear(WIDTH, 4 * WIDTH),
            torch.nn.GELU(),
            torch.nn.Linear(4 * WIDTH, WIDTH),
        )

    def forward(self, x, cache):
        projected = self.qkv(self.norm(x)).unflatten(-1, (3, cache.heads, -1))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4).unbind()
        cache = cache.extended(keys, values)
        attended = torch.nn.functional.scaled_dot_product_attention(
            queries, cache.keys, cache.values
        )
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return Result(cache, BaseModelOutput(x + self.mlp(x), hidden_states=(x,)))


@pytest.mark.parametrize("strict", [True, False])
def test_a_block_with_a_growing_cache_matches_eager(strict, tmp_path):
    torch.manual_seed(0)
    block, tokens = Block().eval(), torch.randn(4, 2, 1, WIDTH)
    cache = Cache(*(torch.randn(2, HEADS, 3, WIDTH // HEADS) for _ in range(2)))
    past = {2: torch.export.Dim("past", min=2, max=64)}
    with registered(Cache, Result):
        program = torch.export.export(
            block, (tokens[0], cache), dynamic_shapes=(None, [past, past]), strict=strict
        )
        torch.export.save(program, tmp_path / "block.pt2")
        loaded = torch.export.load(tmp_path / "block.pt2").module()
        for token in tokens:
            result = loaded(token, cache)
            assert_same(result, block(token, cache))
            cache = result.cache
    assert type(result.output) is BaseModelOutput
    assert cache.keys.shape[2] == 7


def test_a_model_output_converts():
    output = to_jax(BaseModelOutput(torch.ones(2), hidden_states=(torch.ones(1),)))
    assert lw.is_data(output.last_hidden_state)
    assert isinstance(to_torch(output).hidden_states[0], torch.Tensor)


def test_generated_callbacks_serve_a_model_output():
    @dataclasses.dataclass
    class Scores(transformers.utils.ModelOutput):
        logits: object = None
        loss: object = None

    flatten, _, unflatten = make_flattening_function_for_dataclass(Scores, set())
    values, context = flatten(Scores(logits=torch.ones(2)))
    back = unflatten([value + 1 for value in values], context)
    assert back.logits is back["logits"]
    assert (back.logits.tolist(), back.loss) == ([2.0, 2.0], None)
