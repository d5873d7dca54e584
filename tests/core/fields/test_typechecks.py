from typing import Annotated

import attrs
import jax
import jax.numpy as jnp
import pytest
from beartype import beartype
from jaxtyping import Array, Float, Int, TypeCheckError

import leafwise as lw
from tests.support import COPIERS, P, run_python


@lw.frozen(typechecker=beartype)
class Cloud:
    points: Float[Array, "n 3"]  # noqa: F722
    _masses: "Float[Array, 'n']" = lw.array(converter=jnp.asarray)  # noqa: F821
    dt: float = lw.array(default=0.1)
    gains: list[float] | None = None
    phase: P = P.A
    parent: "Cloud | None" = None
    order: Annotated[int, "even"] = lw.static(default=2)


def cloud(n=4, **options):
    return Cloud(jnp.ones((4, 3)), [1.0] * n, **options)


def test_fields_share_their_axis_names():
    assert cloud(parent=Cloud(jnp.ones((2, 3)), jnp.ones(2))).points.shape == (4, 3)
    with pytest.raises(TypeCheckError, match=r"(?s)Cloud.*_masses.*n=4"):
        cloud(5)


@pytest.mark.parametrize(
    "wrong", [{"dt": "1"}, {"gains": ["a"]}, {"phase": 0}, {"order": 2.0}, {"parent": 1}]
)
def test_other_annotations_are_checked_too(wrong):
    with pytest.raises(TypeCheckError, match=f"parameter '{next(iter(wrong))}'"):
        cloud(**wrong)


def test_replace_checks_against_the_fields_that_stay():
    assert lw.replace(cloud(), points=jnp.zeros((2, 3)), masses=[1.0, 2.0]).dt == cloud().dt
    with pytest.raises(TypeCheckError, match="_masses"):
        lw.replace(cloud(), points=jnp.zeros((2, 3)))


def test_what_passes_eagerly_passes_under_jit():
    start = cloud(dt=1, gains=[0.5])
    for rebuild in (attrs.evolve, lambda c: lw.replace(c, points=c.points)):
        assert jax.jit(rebuild)(start) == rebuild(start)


def test_unflattening_never_checks():
    batch = jax.vmap(lambda scale: lw.replace(cloud(), dt=scale))(jnp.ones(5))
    assert batch.points.shape == (5, 4, 3)
    assert lw.tree.mask(batch, lambda c: c.dt).dt is True
    assert all(copier(batch) == batch for copier in COPIERS)


def test_subclasses_inherit_it():
    @lw.frozen
    class Labelled(Cloud):
        labels: Int[Array, "n"] = lw.array(kw_only=True)  # noqa: F821
        late: int = lw.field(init=False)

    class Plain(Cloud):
        pass

    @lw.frozen(typechecker=None)
    class Unchecked(Cloud):
        pass

    points, masses = jnp.ones((4, 3)), jnp.ones(4)
    assert Labelled(points, masses, labels=jnp.arange(4)).labels[3] == 3
    assert Unchecked(None, 1.0).points is None
    with pytest.raises(TypeCheckError, match="labels"):
        Labelled(points, masses, labels=jnp.arange(3))
    with pytest.raises(TypeCheckError, match="Plain"):
        Plain(points, masses[1:])


def test_a_name_that_does_not_exist_is_refused():
    @lw.define(typechecker=beartype)
    class C:
        x: "Missing"  # noqa: F821

    with pytest.raises(NameError, match=r"of C can't be checked.*Missing"):
        C(1)
    with pytest.raises(TypeError, match="typechecker=True"):
        lw.define(type("C", (), {}), typechecker=True)


def test_jaxtyping_and_flax_are_imported_only_by_the_user():
    run_python("""
        import sys, leafwise as lw

        @lw.define
        class C:
            x: float

        assert lw.replace(C(1.0), x=2.0) == C(2.0)
        assert not {"jaxtyping", "flax"} & sys.modules.keys()
        from flax import serialization
        assert serialization.from_bytes(C(0.0), serialization.to_bytes(C(1.0))) == C(1.0)
    """)
