import jax
import pytest

import leafwise as lw
from leafwise._core.support import warn


def test_a_warning_points_at_the_users_line_through_a_trace():
    with pytest.warns(lw.LeafwiseWarning, match="a slip") as caught:
        jax.jit(warn, static_argnums=0)("a slip")
    assert [each.filename for each in caught] == [__file__]
