"""The project's checks. Each session installs what it needs."""

import pathlib

import nox

nox.options.sessions = ["tests", "lint", "docs"]

PROJECT = nox.project.load_toml("pyproject.toml")
ROOT = pathlib.Path(__file__).parent


def install(session: nox.Session, *groups: str) -> None:
    """Install the project with every extra but torch, and the dependency groups."""
    extras = ".[optimize,export,plot,warp]"
    session.install("-e", extras, *nox.project.dependency_groups(PROJECT, *groups))


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests, except those that need torch."""
    install(session, "test")
    session.run("pytest", "-q", "-n", "auto", "--maxprocesses", "4", *session.posargs)


@nox.session
def torch(session: nox.Session) -> None:
    """Run the tests that need torch."""
    install(session, "test", "test-torch")
    session.run("python", "-c", "import torch, transformers, optree")  # No silent skips.
    session.run("pytest", "-q", "-n", "2", "-k", "torch or plot", *session.posargs)


@nox.session
def fits(session: nox.Session) -> None:
    """Run the long sweeps of fits, which the other sessions leave out."""
    install(session, "test")
    session.run("pytest", "tests/optimize", "-n", "2", "-m", "exhaustive", *session.posargs)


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
    session.run("mkdocs", "build", "--strict")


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
