"""Run a Hypothesis test briefly by default, and at length among the sweeps."""

import inspect

import pytest
from hypothesis import given, settings


def drawn(quick, long, **strategies):
    """Like `given`, with `quick` examples, and again with `long` ones under `exhaustive`."""

    def decorate(check):
        def test(examples, **parameters):
            settings(max_examples=examples)(given(**strategies)(check))(**parameters)

        names = [n for n in inspect.signature(check).parameters if n not in strategies]
        test.__signature__ = inspect.Signature(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
            for name in ("examples", *names)
        )
        counts = [quick, pytest.param(long, marks=pytest.mark.exhaustive)]
        return pytest.mark.parametrize("examples", counts)(test)

    return decorate
