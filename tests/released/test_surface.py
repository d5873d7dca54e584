"""Every released name and argument is still there. Additions pass."""

import json
import pathlib

import pytest

from tests.fixtures.named import OPTIONAL
from tests.released.surface import breaks, signature, surface

RELEASED = [
    pytest.param(module, names, id=f"{file.stem}-{module}")
    for file in sorted(pathlib.Path(__file__).parent.glob("v*.json"))
    for module, names in json.loads(file.read_text()).items()
]
# `x64=False` and `x64=True` mean what they did. The default no longer narrows the user's data.
INTENDED = {
    f"leafwise.optimize.{name}: x64 has another default"
    for name in ("minimize", "least_squares", "root", "Problem", "Problem.__init__")
}
# `method="trf"` means what it did. The default first tries MINPACK, which is quicker.
INTENDED |= {"leafwise.optimize.least_squares: method has another default"}


@pytest.mark.parametrize(("module", "released"), RELEASED)
def test_the_released_surface_stands(module, released):
    suffix = module.removeprefix("leafwise")
    if suffix in OPTIONAL:
        pytest.importorskip(OPTIONAL[suffix])
    current = surface(suffix)
    assert not released.keys() - current.keys()
    broken = {
        f"{module}.{name}: {reason}"
        for name, parameters in released.items()
        if parameters is not None
        for reason in breaks(parameters, current[name] or [])
    }
    assert broken <= INTENDED


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda a, b=1, *, c=2, **rest: 0, []),
        (lambda a, b=1, new=0, *, d=3, c=2, **rest: 0, []),
        (lambda a=0, b=1, c=2, **rest: 0, []),
        (lambda a, *, c=2, **rest: 0, ["b is gone"]),
        (lambda a, b=1, *, c=2: 0, ["*rest is gone"]),
        (lambda a, b=1, *, c=3, **rest: 0, ["c has another default"]),
        (lambda a, b=1, *, c, **rest: 0, ["c has another default"]),
        (lambda a, *, b=1, c=2, **rest: 0, ["b became KEYWORD_ONLY"]),
        (lambda a, new=0, b=1, *, c=2, **rest: 0, ["b moved"]),
        (lambda a, b=1, *, c=2, new, **rest: 0, ["new is new and required"]),
    ],
)
def test_a_changed_argument_is_a_break_and_an_addition_is_none(changed, expected):
    assert (
        breaks(signature(lambda a, b=1, *, c=2, **rest: 0), signature(changed)) == expected
    )
