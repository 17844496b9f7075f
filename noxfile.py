"""`nox` runs what CI runs. `nox --list` shows the rest, such as `nox -s "tests(torch='2.13')"`."""

import shutil
from pathlib import Path

import nox

ROOT = Path(__file__).parent
PACKAGES = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))
TORCH = ["2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]
OLDEST, NEWEST = TORCH[0], TORCH[-1]

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv"
nox.options.sessions = [
    "lint",
    "types",
    f"tests(torch='{OLDEST}')",
    f"tests(torch='{NEWEST}')",
    "triton",
    "executorch",
    "from_git",
]


def install_wheels(session: nox.Session, *requirements: str) -> None:
    """Test what users get: entry points exist only in an installed package."""
    wheels = Path(session.create_tmp()) / "wheels"
    shutil.rmtree(wheels, ignore_errors=True)
    for package in PACKAGES:
        session.run_install("uv", "build", "--quiet", "--wheel", "-o", wheels, package)
    session.install(*(f"{wheel}[test]" for wheel in wheels.glob("*.whl")), *requirements)


def pytest(session: nox.Session, *args: str, **env: str) -> None:
    env["TORCHINDUCTOR_CACHE_DIR"] = str(Path(session.create_tmp(), "inductor").resolve())
    env["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The test workers already use every core.
    env["OMP_WAIT_POLICY"] = "passive"
    options = ["-q", "-n", "auto", "--maxprocesses", "16", "--dist", "worksteal"]
    session.run("pytest", *options, *(session.posargs or args), env=env)


@nox.session
def lint(session: nox.Session) -> None:
    session.install("ruff")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    session.install("mypy", f"torch=={NEWEST}.*")
    session.run("mypy", *(package / "src" for package in PACKAGES))


@nox.session
@nox.parametrize("torch", TORCH)
def tests(session: nox.Session, torch: str) -> None:
    """Every package's tests and the integration tests, on the CPU and on a GPU if there is one."""
    install_wheels(session, f"torch=={torch}.*")
    pytest(session, "packages", "integration_tests")


@nox.session
def triton(session: nox.Session) -> None:
    """The generated Triton, run by Triton's interpreter, which needs no GPU."""
    install_wheels(session, f"torch=={NEWEST}.*")
    pytest(session, "packages/inductor-device-assert", "-k", "cpu", TRITON_INTERPRET="1")


@nox.session
def executorch(session: nox.Session) -> None:
    """The tests that need ExecuTorch, on the torch that it pins."""
    install_wheels(session, "executorch==1.6.*", "torch==2.15.*")
    pytest(session, "packages", "-m", "executorch")


@nox.session
def from_git(session: nox.Session) -> None:
    """Install the committed umbrella alone from a git URL, and run its demo elsewhere."""
    session.install(f"assert-suite @ git+{ROOT.as_uri()}#subdirectory=packages/assert-suite")
    session.chdir(session.create_tmp())
    session.run("assert-suite", "demo")
