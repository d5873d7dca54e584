"""Checkpoints that a release wrote still open whole."""

import jax
import pytest

import leafwise as lw
from leafwise import checkpoint
from tests.fixtures.checkpoints import NAMES, run
from tests.support import ROOT

FOLDER = ROOT / "tests" / "fixtures" / "checkpoints"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("with_like", [False, True])
def test_a_checkpoint_opens(name, with_like):
    expected = run()
    like = jax.tree.map(lambda leaf: leaf, expected) if with_like else None
    loaded = checkpoint.load(FOLDER / name, like)
    assert lw.tree.diff(loaded, expected) == []
    assert list(loaded) == list(expected)
    assert loaded["static"].x.weak_type
