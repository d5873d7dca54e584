"""Every example in the README, the docs and the docstrings runs.

The Python blocks of a page run as one script. A `text` block right after one is its output.
"""

import ast
import contextlib
import importlib.util
import re
import textwrap

import pytest

from tests.scripts import run_script
from tests.support import ROOT, import_nnx

_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```\n(?:\n```text\n(.*?)^```)?", re.M | re.S)
_OPTIONAL = ("torch", "transformers", "warp")

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCES = sorted((ROOT / "src").rglob("*.py"))


def with_examples(files):
    found = [file for file in files if "```python" in file.read_text()]
    return pytest.mark.parametrize(
        "file", found, ids=lambda file: str(file.relative_to(ROOT))
    )


def absent_extras(code):
    used = [n for n in _OPTIONAL if re.search(rf"^\s*(import|from) .*\b{n}\b", code, re.M)]
    absent = [name for name in used if not importlib.util.find_spec(name)]
    return absent + ["NNX"] * ("import nnx" in code and not has_nnx())


def has_nnx():
    with contextlib.suppress(pytest.skip.Exception):
        return bool(import_nnx())
    return False


def skip_without_extras(code):
    for name in absent_extras(code):
        pytest.skip(f"{name} is not installed")


def run(code, folder):
    skip_without_extras(code)
    script = folder / "example.py"
    script.write_text(code)
    status, printed, errors = run_script(script)
    assert status == 0, errors
    assert "LeafwiseWarning" not in errors
    return printed


@with_examples(PAGES)
def test_page(file, tmp_path):
    blocks = _BLOCK.findall(file.read_text())
    assert len(blocks) == file.read_text().count("```python")
    if file.name not in ("torch.md", "warp.md"):
        # An example that needs an absent extra stands alone, so the rest of its page runs.
        blocks = [block for block in blocks if not absent_extras(block[1])]
    printed = run("\n".join(textwrap.dedent(code) for _, code, _ in blocks), tmp_path)
    for _, _, output in blocks:
        assert output in printed


@with_examples(SOURCES)
def test_docstrings(file, tmp_path):
    kinds = ast.Module, ast.ClassDef, ast.FunctionDef
    nodes = [
        node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, kinds)
    ]
    texts = [f"{ast.get_docstring(node)}\n" for node in nodes]
    examples = [
        textwrap.dedent(code) for text in texts for _, code, _ in _BLOCK.findall(text)
    ]
    assert len(examples) == file.read_text().count("```python")
    for code in examples:
        # The bridges register classes for good, and Warp reads a kernel from its file.
        if any(name in file.parts or name in code for name in (*_OPTIONAL, "export")):
            run(code, tmp_path)
        else:
            exec(compile(code, str(file), "exec"), {"__name__": __name__})
