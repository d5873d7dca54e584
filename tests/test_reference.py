"""The examples of the guide to liblaf.jarp's API, with only the import changed."""

import ast

import jax
import pytest

from tests.support import SHARED

GUIDE = SHARED / "reference" / "pytree-workflows.txt"


def examples(new_import):
    """Give each run of lines that starts with an import and parses as Python."""
    blocks = []
    for section in GUIDE.read_text().split("¶"):
        lines = section.replace("from liblaf import jarp", new_import).splitlines()
        starts = [n for n, line in enumerate(lines) if line.startswith("import ")]
        for end in range(len(lines), starts[0], -1) if starts else ():
            try:
                blocks.append(ast.parse("\n".join(lines[starts[0] : end])))
                break
            except SyntaxError:
                continue
    return blocks


@pytest.mark.skipif(not GUIDE.exists(), reason="the guide is not in ../shared/reference")
@pytest.mark.parametrize(
    "new_import", ["import leafwise as jarp", "from leafwise.compat import jarp"]
)
def test_every_example_runs(new_import):
    fields, flat, phases, proxy = scopes = [{"__name__": __name__} for _ in range(4)]
    for block, scope in zip(examples(new_import), scopes, strict=True):
        exec(compile(block, str(GUIDE), "exec"), scope)
    assert (len(fields["leaves"]), len(fields["leaves_with_extra"])) == (1, 2)
    assert flat["flat_again"].tolist() == [1, 1, 1, 0, 0, 0, 0]
    assert flat["round_trip"]["static"] == "foo"
    assert phases["phase"].name == "<unknown>"
    assert phases["phase"].value.tolist() == [0, 1, 0]
    assert proxy["restored"][1] == "static"
    assert len(jax.tree.leaves(proxy["restored"])) == 1
