import jax
import jax.numpy as jnp
import numpy as np
import pytest
import treescope

import leafwise as lw
from tests.foreign import Flax, network
from tests.support import A, Layer, P, S, model


def test_small_arrays_in_full_and_large_ones_by_shape():
    assert (
        repr(A(jnp.ones((64, 2)), np.array([[1, 2]], "i1")))
        == "A(x=f32[64,2], s=i8[1,2] [[1, 2]])"
    )
    assert repr(A(P.B, (jax.random.key(0),))) == "A(x=P.B, s=(key<fry>[],))"


def test_long_output_is_indented():
    assert repr(model()).splitlines() == [
        "Model(",
        "    layers=[",
        "        Layer(",
        "            w=f32[2,3] [[1.0, 1.0, 1.0], [1.0, 1.0, 1.0]],",
        "            b=f32[] 0.0,",
        "            activation='tanh',",
        "        ),",
        "        Layer(w=f32[2] [3.0, 3.0], b=f32[] 0.0, activation='relu'),",
        "    ],",
        "    rate=f32[] 1.0,",
        "    scale=f32[] 2.0,",
        "    name='model',",
        ")",
    ]


def test_tracers_deleted_and_abstract_arrays():
    assert (
        jax.jit(lambda a: S(None, repr(a)))(A(1.0, P.A)).s
        == "A(x=f32[] <traced>, s=P(i32[] <traced>))"
    )
    a = A(jnp.ones(1), jax.ShapeDtypeStruct((2,), "f4"))
    a.x.delete()
    assert repr(a) == "A(x=f32[1] <deleted>, s=f32[2] <abstract>)"


def test_a_large_array_is_not_read():
    class Unreadable(np.ndarray):
        __array__ = __getitem__ = __repr__ = __iter__ = None

    assert repr(A(np.ones(100).view(Unreadable), None)) == "A(x=f64[100], s=None)"


def test_repr_options_and_foreign_classes():
    @lw.define
    class C:
        hidden: int = lw.static(repr=False)
        custom: int = lw.static(repr=hex)

    assert repr(C(1, 255)) == "C(custom=0xff)"
    assert "'w': f32[64,2]" in repr(A(network(Flax), None))


def test_a_long_list_is_cut():
    assert "<900 more>" in repr(A(list(range(1000)), None))


def test_a_cycle_prints():
    a = A(None, None)
    a.x = [a]
    assert repr(a) == "A(x=[A(...)], s=None)"


# Treescope reads every name in NumPy and JAX, the deprecated ones too.
@pytest.mark.filterwarnings("ignore:.*deprecated:DeprecationWarning")
def test_treescope():
    assert "activation='<b>'" in treescope.render_to_text(
        Layer(jnp.ones(3), activation="<b>")
    )
    html = treescope.render_to_html(
        Layer(jnp.ones(3), activation="<marquee>"), compressed=False
    )
    assert "activation" in html
    assert "<marquee>" not in html
