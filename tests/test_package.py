import importlib
import pkgutil
import re
import tomllib

import pytest

import leafwise
from leafwise._core.support._extras import needs_extra
from tests.support import ROOT, run_python


def test_import_and_class_definitions_start_no_backend_and_load_no_extra():
    code = """
        import enum, sys
        import leafwise as lw

        class Phase(lw.Enum):
            START = enum.auto()

        @lw.define
        class State:
            x: object = lw.array(default=[0.0, 1.0], bounds=(0, 1))
            phase: Phase = lw.array(default=Phase.START)
            other: Phase = Phase.START
            mode: Phase = lw.static(default=Phase.START)
            extra: object = lw.auto(default=(Phase.START, 1))

        assert not {"warp", "torch", "matplotlib", "tqdm", "scipy.optimize"} & set(sys.modules)
    """
    # Starting a backend fails when the platform is unknown.
    run_python(code, env={"JAX_PLATFORMS": "none"})


def test_every_public_module_lists_its_names():
    for found in pkgutil.walk_packages(leafwise.__path__, "leafwise.", lambda _: None):
        if "._" not in found.name:
            try:
                module = importlib.import_module(found.name)
            except ModuleNotFoundError:
                continue
            assert all(hasattr(module, name) for name in module.__all__)


def test_a_missing_extra_says_how_to_install_it():
    with (
        pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[plot\]"'),
        needs_extra("plot", "Plotting"),
    ):
        importlib.import_module("a_module_that_is_absent")


def test_every_extra_that_an_error_names_exists():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    source = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    named = set(re.findall(r'needs_extra\("(\w+)"', source))
    assert "checkpoint" in named
    assert named <= extras["optional-dependencies"].keys()


def test_a_package_is_imported_through_what_it_exports():
    for file in (ROOT / "src" / "leafwise").rglob("*.py"):
        own = file.relative_to(ROOT / "src").parts[1]
        inner = re.findall(r"from leafwise\.(\w+)(?:\._| import _)", file.read_text())
        # Old pickles name private modules, so `_released` has to reach them.
        assert set(inner) <= {own} or own == "_released.py", file


def test_the_version_is_the_projects():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    source = ROOT / settings["tool"]["hatch"]["version"]["path"]
    assert "version" in settings["project"]["dynamic"]
    assert f'\n__version__ = "{leafwise.__version__}"\n' in source.read_text()
