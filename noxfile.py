"""The project's checks. Each session installs what it needs."""

import os
import pathlib
import shutil
import subprocess

import nox

nox.options.sessions = ["tests", "lint", "docs"]

PROJECT = nox.project.load_toml("pyproject.toml")
ROOT = pathlib.Path(__file__).parent

# What depends on the versions of Python, attrs, JAX, NumPy and wrapt. The rest of the suite
# mostly tests other libraries, and takes far longer.
CORE_TESTS = [
    "tests/batch",
    "tests/classes",
    "tests/compare",
    "tests/compat",
    "tests/core",
    "tests/domains",
    "tests/released",
    "tests/select",
    "tests/text",
    "tests/transforms",
    "tests/tree",
    "tests/vectors",
    "tests/test_encoding.py",
    "tests/test_laws.py",
    "tests/test_lax.py",
    "tests/test_modes.py",
    "tests/examples/test_fit.py",
]
# Each worker takes a run of neighbouring tests, which share their compiled code.
PYTEST = ["-m", "pytest", "-q", "-n", "auto", "--maxprocesses=4", "--dist=worksteal"]

# Minor versions of Python 3: the newest that runs the whole suite in CI, and the one to fetch.
FULLY_TESTED, FETCHED = 12, 14


def install(session: nox.Session, *groups: str) -> None:
    """Install the project with every extra but torch, and the dependency groups."""
    extras = ".[optimize,checkpoint,export,plot,typecheck,warp]"
    session.install("-e", extras, *nox.project.dependency_groups(PROJECT, *groups))


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests, except those that need torch."""
    install(session, "test")
    # Most of the time goes into compiling code that runs once, so XLA need not optimize it.
    flags = os.environ.get("XLA_FLAGS", "--xla_backend_optimization_level=0")
    session.run("python", *PYTEST, *session.posargs, env={"XLA_FLAGS": flags})


@nox.session
def lowest(session: nox.Session) -> None:
    """Run the core's tests with the lowest versions that the project declares."""
    session.install(*core_requirements(), *lowest_versions())
    session.run("python", *PYTEST, *(session.posargs or CORE_TESTS))


@nox.session(venv_backend="none")
def newest(session: nox.Session) -> None:
    """Run the core's tests on the newest Python that is installed, or on conda-forge's."""
    folder = ROOT / ".nox" / "newest"
    pythons = installed_pythons()
    if max(pythons, default=0) < FETCHED:
        if fetched := fetch_python(folder / "python"):
            pythons[FETCHED] = fetched
        else:
            session.warn(f"Python 3.{FETCHED} is absent, and micromamba can't get it.")
    if not pythons:
        session.skip(f"no Python newer than 3.{FULLY_TESTED} is to be had")
    python = str(folder / "venv" / "bin" / "python")
    session.run(pythons[max(pythons)], "-m", "venv", "--clear", str(folder / "venv"))
    session.run(python, "--version")
    session.run(python, "-m", "pip", "install", *core_requirements(), silent=True)
    session.run(python, *PYTEST, *(session.posargs or CORE_TESTS))


def core_requirements() -> list[str]:
    """Give pip's arguments for the project and what the core's tests import."""
    groups = nox.project.dependency_groups(PROJECT, "test-core")
    return ["-e", ".[optimize,checkpoint,export]", *groups]


def lowest_versions() -> list[str]:
    """Pin each dependency of the core and of the fits to its lower bound."""
    project = PROJECT["project"]
    declared = [*project["dependencies"], *project["optional-dependencies"]["optimize"]]
    return [each.replace(">=", "==") for each in declared]


def installed_pythons() -> dict[int, str]:
    """Find the Pythons newer than the fully tested one, by minor version."""
    pyenv = pathlib.Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    found = {}
    for minor in range(FULLY_TESTED + 1, FETCHED + 10):
        in_pyenv = pyenv.glob(f"versions/3.{minor}.*/bin/python")
        for python in [*map(str, in_pyenv), shutil.which(f"python3.{minor}")]:
            # pyenv puts a shim on the path even for a version that is not active.
            if (
                python
                and not subprocess.run([python, "-V"], capture_output=True).returncode
            ):
                found[minor] = python
    return found


def fetch_python(prefix: pathlib.Path) -> str | None:
    """Install Python from conda-forge under `prefix`, if micromamba is there and can."""
    python = prefix / "bin" / "python"
    if not python.exists() and shutil.which("micromamba"):
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(prefix)]
        channel = ["--override-channels", "--channel", "conda-forge"]
        subprocess.run([*create, *channel, f"python=3.{FETCHED}"])
    return str(python) if python.exists() else None


@nox.session
def torch(session: nox.Session) -> None:
    """Run the tests that need torch."""
    install(session, "test", "test-torch")
    session.run("python", "-c", "import torch, transformers, optree")  # No silent skips.
    session.run(
        "pytest", "-q", "-n", "2", "-k", "torch or plot or checkpoints.md", *session.posargs
    )


@nox.session
def sweeps(session: nox.Session) -> None:
    """Run the long sweeps, which the other sessions leave out."""
    install(session, "test")
    session.run("python", *PYTEST, "-m", "exhaustive", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code, and mypy and import-linter on the source."""
    install(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the site into `site/`."""
    session.install(*nox.project.dependency_groups(PROJECT, "docs"))
    session.run("zensical", "build", "--clean", "--strict")


@nox.session
def package(session: nox.Session) -> None:
    """Run an example away from the source, from a wheel and from a git URL."""
    folder = pathlib.Path(session.create_tmp()).resolve()
    session.run("pip", "wheel", "--no-deps", "--wheel-dir", str(folder), ".", silent=True)
    session.chdir(folder)
    [wheel] = folder.glob("leafwise-*.whl")
    for source in (wheel.as_uri(), f"git+{ROOT.as_uri()}"):
        session.run("pip", "uninstall", "--yes", "leafwise", silent=True)
        session.install(f"leafwise[optimize] @ {source}")
        session.run("python", str(ROOT / "examples" / "fit.py"))


@nox.session
def benchmark(session: nox.Session) -> None:
    """Time leafwise beside its peers, and rewrite the figures in the docs."""
    install(session, "benchmark")
    session.run("python", "-m", "benchmarks", *session.posargs)
