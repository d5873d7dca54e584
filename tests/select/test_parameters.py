import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise import tree
from leafwise._core.traversal import flatten
from leafwise._select import free_steps, settings_of

PARAMS = {"c": jnp.ones(3), "d": jnp.ones(2), "e": jnp.ones(2), "n": 3}
SOME = np.array([True, False, True])
FREE = {"c": SOME, "d": np.ones(2, bool), "e": jnp.zeros(2, bool), "n": False}


def test_a_mask_marks_the_free_entries_of_a_leaf():
    c, d, e, _ = settings_of(flatten(PARAMS)[1], free_steps(PARAMS, FREE))
    assert (c.free, c.entries.tolist()) == (True, [True, False, True])
    assert (d.free, d.entries, e.free, e.entries) == (True, None, False, None)
    assert tree.mask(PARAMS, FREE)["c"].tolist() == SOME.tolist()


def test_a_selection_is_a_key_that_tells_masks_apart():
    masks = SOME, SOME.copy(), ~SOME
    assert len({free_steps(PARAMS, FREE | {"c": mask}) for mask in masks}) == 2


def test_a_mask_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match=r"\['c'\] has the shape \(1, 3\)"):
        free_steps(PARAMS, FREE | {"c": SOME[None]})
    with pytest.raises(TypeError, match=r"leaf at \['c'\].* NumPy array"):
        free_steps(PARAMS, FREE | {"c": SOME.tolist()})
    with pytest.raises(TypeError, match=r"\['c'\] is traced"):
        jax.jit(lambda mask: free_steps(PARAMS, FREE | {"c": mask}))(SOME)
    with pytest.raises(TypeError, match=r"Only free= .* \['c'\]"):
        tree.update(PARAMS, FREE, 0.0)


def test_a_python_int_is_refused_if_a_function_asks_for_it():
    with pytest.raises(TypeError, match=r"\['n'\].* Write 3\.0"):
        free_steps(PARAMS, lambda p: (p["c"], p["n"]))
    assert lw.ravel(PARAMS, free=True)[0].size == 7


def test_a_leaf_has_the_domain_of_the_innermost_field():
    outer, inner = object(), object()

    @lw.frozen
    class Inner:
        a: object = lw.array(domain=inner)
        b: object = lw.array(bounds=(0, 1))

    @lw.frozen
    class Outer:
        part: Inner = lw.array(domain=outer)
        c: object = 1.0

    settings = settings_of(flatten(Outer(Inner(1.0, 1.0)))[1], None)
    assert [setting.domain for setting in settings] == [inner, outer, None]
