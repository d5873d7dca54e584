import jax
import jax.numpy as jnp

from leafwise import tree
from tests.foreign import each_library, network
from tests.support import A, P, S


@each_library
def test_the_table(cls):
    lines = tree.summary(network(cls)).splitlines()
    assert [line.split() for line in lines[2:-2]] == [
        [".layers[0]['activation']", "static", "'relu'"],
        [".layers[0]['w']", "data", "f32[64,2]", "512"],
        [".layers[1]['w']", "data", "f32[2]", "8"],
        [".rate", "data", "f32[]", "4"],
        [".name", "static", "'net'"],
    ]
    assert lines[-1] == "total: 3 leaves, 131 elements, 524 bytes; 2 statics"


def test_tracers_abstract_arrays_keys_and_enums():
    state = A([P.B, jax.random.key(0)], [jnp.ones(3), (2, 3)])
    total = "total: 3 leaves, 5 elements, 24 bytes; 1 static"
    assert tree.summary(state).endswith(total)
    assert tree.summary(jax.eval_shape(lambda: state)).endswith(total)
    assert jax.jit(lambda s: S(None, str(tree.summary(s))))(state).s.endswith(total)
