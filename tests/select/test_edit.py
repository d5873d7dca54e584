import collections
import dataclasses

import attrs
import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import leafwise as lw
from leafwise import tree
from leafwise.testing import assert_equal
from tests.foreign import each_library, network
from tests.support import A, Layer, P, S, model, paths


@lw.frozen
class Body:
    mass: float = lw.array(
        converter=lambda grams: grams / 1000, validator=attrs.validators.gt(0)
    )
    _tag: str = lw.static(default="", converter=str.upper)
    weight: float = lw.array(
        default=1.0,
        converter=attrs.Converter(lambda g, self: g * self.mass, takes_self=True),
    )


class TestReplace:
    def test_only_what_changed_is_converted(self):
        body = lw.replace(Body(2000.0, weight=1.0), tag="a")
        assert (body.mass, body._tag, body.weight) == (2, "A", 2)
        assert lw.replace(body, weight=3.0, mass=1000.0).weight == 3

    def test_only_what_changed_is_validated(self):
        negated = jax.tree.map(lambda x: -x, Body(2000.0))
        assert lw.replace(negated, _tag="a").mass == -2
        with pytest.raises(ValueError, match="mass"):
            lw.replace(Body(1.0), mass=-1.0)

    def test_a_misspelt_field_gets_a_suggestion(self):
        with pytest.raises(TypeError, match=r"no field 'mas'\. Did you mean 'mass'"):
            lw.replace(Body(1.0), mas=1)

    def test_the_typechecker_runs(self):
        beartype = pytest.importorskip("beartype").beartype
        cls = lw.frozen(typechecker=beartype)(
            type("C", (), {"__annotations__": {"n": int}})
        )
        assert lw.replace(cls(1), n=2).n == 2
        with pytest.raises(Exception, match="'two'"):
            lw.replace(cls(1), n="two")

    def test_an_unset_field_can_be_given(self):
        cls = lw.frozen(type("C", (), {"x": lw.array(init=False)}))
        assert lw.replace(cls(), x=1).x == 1

    def test_a_static_field_refuses_an_array(self):
        with pytest.raises(lw.StaticFieldError, match=r"S\.s"):
            lw.replace(S(1, 2), s=jnp.ones(1))

    def test_untouched_auto_fields_keep_their_role(self):
        axes = jax.tree.map(lambda _: 0, A(1.0, jnp.ones(1)))
        assert paths(lw.replace(axes, x=1)) == [".x", ".s"]
        assert paths(lw.replace(axes, s=0)) == [".x"]

    @each_library
    def test_any_library(self, cls):
        changed = lw.filter_jit(lambda n: lw.replace(n, rate=n.rate * 2, name="new"))(
            network(cls)
        )
        assert_equal(changed, network(cls, rate=1.0, name="new"))

    def test_dicts_named_tuples_and_converters_of_equinox(self):
        class Module(eqx.Module):
            n: int = eqx.field(converter=int)

        assert lw.replace({"a": 1, "b": 2}, a=3) == {"a": 3, "b": 2}
        assert lw.replace(collections.namedtuple("N", "a b")(1, 2), b=3) == (1, 3)
        assert lw.replace(Module(1), n="2").n == 2


class TestUpdate:
    @each_library
    @pytest.mark.parametrize(
        "transform", [lambda f: f, lw.filter_jit], ids=["eager", "jit"]
    )
    def test_any_depth_and_role(self, cls, transform):
        def edit(n):
            n = tree.apply(n, lambda n: n.layers[0]["w"], lambda w: 3 * w)
            return tree.update(n, lambda n: (n.name, n.rate), ("new", jnp.float32(2)))

        original = network(cls)
        assert_equal(transform(edit)(original), network(cls, 3.0, 2.0, "new"))
        assert_equal(original, network(cls))

    def test_inside_static_and_auto_values(self):
        @dataclasses.dataclass(frozen=True)
        class Config:
            steps: dict

        original = A(S(1.0, Config({"n": 1})), [jnp.ones(1), "relu"])
        edited = tree.update(original, lambda a: (a.x.s.steps["n"], a.s[1]), (2, "tanh"))
        assert edited == A(S(1.0, Config({"n": 2})), [jnp.ones(1), "tanh"])
        assert original.x.s.steps == {"n": 1}
        with pytest.raises(lw.StaticFieldError, match=r"S\.s"):
            tree.update(original, lambda a: a.x.s.steps["n"], jnp.ones(1))

    @each_library
    def test_a_static_field_of_any_library_refuses_an_array(self, cls):
        with pytest.raises(lw.StaticFieldError, match=r"\.name"):
            tree.update(network(cls), lambda n: n.name, jnp.ones(1))

    def test_one_value_for_several_places(self):
        assert tree.update([1, 2, 3], lambda x: x[:2], 0) == [0, 0, 3]
        assert tree.update([1, 2, 3], [True, False, True], (0,)) == [(0,), 2, (0,)]
        assert tree.update([1, None], lambda x: x[1], (4, 5)) == [1, (4, 5)]
        assert tree.update([1], lambda x: x, 2) == 2

    def test_a_dict_keeps_its_order(self):
        assert list(tree.update({"b": 1, "a": 2}, lambda d: d["a"], 3)) == ["b", "a"]

    @pytest.mark.parametrize(
        ("selector", "value", "message"),
        [
            (lambda m: (m.rate, m.name), (1,), "2 parts"),
            (lambda m: (m.layers, m.layers[0].w), 1, "overlaps"),
            (lambda m: (m.layers[0].w, m.layers), 1, "overlaps"),
        ],
    )
    def test_errors(self, selector, value, message):
        with pytest.raises(ValueError, match=message):
            tree.update(model(), selector, value)


class TestMask:
    @each_library
    def test_it_has_the_structure_of_the_tree(self, cls):
        mask = tree.mask(network(cls), lambda n: n.layers[0])
        assert jax.tree.structure(mask) == jax.tree.structure(network(cls))
        assert jax.tree.leaves(mask) == [True, True, False, False]

    def test_in_axes_with_auto_fields_and_enums(self):
        batch = A([jnp.ones(2), P.B], ["relu", jnp.arange(3.0)])
        axes = tree.mask(batch, lambda a: a.s, 0, None)
        result = jax.vmap(lambda a: a.x[0].sum() * a.s[1] * a.x[1].value, in_axes=(axes,))(
            batch
        )
        assert result.tolist() == [0, 2, 4]

    def test_none_selects_what_is_differentiated(self):
        mask = tree.mask([model(), 3, P.A], None)
        assert jax.tree.leaves(mask) == [True] * 5 + [False] * 3

    def test_shapes_give_what_the_real_tree_gives(self):
        value = [model(), 3, P.A, jax.random.key(0), A(1.0, jnp.ones(2))]
        shapes = jax.eval_shape(lambda: value)
        for selector in (None, lambda m: (m[0].layers[1].b, m[4].s)):
            expected = jax.tree.leaves(tree.mask(value, selector))
            assert jax.tree.leaves(tree.mask(shapes, selector)) == expected

    def test_a_static_field_is_refused(self):
        with pytest.raises(ValueError, match=r"\.activation is static"):
            tree.mask(Layer(1.0), lambda layer: layer.activation)
