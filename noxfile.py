"""`nox` runs what CI runs. `nox --list` shows the rest, such as `nox -s "tests(torch='2.13')"`."""

import os
import shutil
import zipfile
from itertools import combinations
from pathlib import Path

import nox

ROOT = Path(__file__).parent
PACKAGES = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))
LIBRARIES = [package.name for package in PACKAGES if package.name != "assert-suite"]
TORCH = ["2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]
OLDEST, NEWEST = TORCH[0], TORCH[-1]
ASSERT_TESTS = "packages/inductor-device-assert/tests"

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv"
nox.options.sessions = [
    "lint",
    "types",
    "docs",
    "build",
    f"tests(torch='{NEWEST}')",
    "oldest",
    "triton",
    "executorch",
    "from_git",
]


def install_wheels(session: nox.Session, *requirements: str, only: tuple[str, ...] = ()) -> None:
    """Test what users get: entry points exist only in an installed package."""
    wheels = Path(session.create_tmp()) / "wheels"
    shutil.rmtree(wheels, ignore_errors=True)
    for package in PACKAGES:
        if not only or package.name in only:
            session.run_install("uv", "build", "--quiet", "--wheel", "-o", wheels, package)
    built = [f"{wheel}[test]" for wheel in wheels.glob("*.whl")]
    session.install(*built, "pytest-xdist", *requirements)


def pytest(session: nox.Session, *args: str, **env: str) -> None:
    env["TORCHINDUCTOR_CACHE_DIR"] = str(Path(session.create_tmp(), "inductor").resolve())
    env["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The test workers already use every core.
    env["OMP_WAIT_POLICY"] = "passive"
    env["PYTHONDONTWRITEBYTECODE"] = ""  # Many tests start Python, which would compile torch anew.
    options = ["-q", "-n", "auto", "--maxprocesses", "16", "--dist", "worksteal"]
    session.run("pytest", *options, *(session.posargs or args), env=env)


@nox.session
def lint(session: nox.Session) -> None:
    session.install("ruff", "import-linter")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    sources = os.pathsep.join(str(package / "src") for package in PACKAGES)
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": sources})


@nox.session(venv_backend="micromamba|mamba|conda")
def workflows(session: nox.Session) -> None:
    """actionlint, which PyPI has only as a download from elsewhere."""
    session.conda_install("actionlint", "shellcheck", channel="conda-forge")
    session.run("actionlint")


@nox.session
def types(session: nox.Session) -> None:
    session.install("mypy", "cloudpickle", "numpy", f"torch=={NEWEST}.*")
    session.run("mypy", *(package / "src" for package in PACKAGES))


@nox.session
@nox.parametrize("torch", TORCH)
def tests(session: nox.Session, torch: str) -> None:
    """Every package's tests and the integration tests, on the CPU and on a GPU if there is one."""
    install_wheels(session, f"torch=={torch}.*")
    pytest(session, "packages", "integration_tests")


@nox.session
def oldest(session: nox.Session) -> None:
    """The oldest torch, without the tests marked `thorough`."""
    install_wheels(session, f"torch=={OLDEST}.*")
    pytest(session, "packages", "-m", "not thorough")


@nox.session
def newest(session: nox.Session) -> None:
    """Everything, on the newest torch that the index has, pre-releases included."""
    install_wheels(session)
    session.install("--upgrade", "--prerelease=allow", "torch")
    pytest(session, "packages", "integration_tests")


@nox.session(python=["3.11", "3.12", "3.13", "3.14"])
def bytecode(session: nox.Session) -> None:
    """Capture, which reads each Python's own bytecode."""
    install_wheels(session, f"torch=={NEWEST}.*", only=("inductor-device-assert",))
    names = ["capture", "forms", "harmless", "messages", "rewritten"]
    pytest(session, *(f"{ASSERT_TESTS}/test_{name}.py" for name in names))


@nox.session
@nox.parametrize(
    "names", [nox.param(s, id="+".join(s)) for n in (1, 2) for s in combinations(LIBRARIES, n)]
)
def subset(session: nox.Session, names: tuple[str, ...]) -> None:
    """A library alone, or two without the third."""
    install_wheels(session, f"torch=={NEWEST}.*", "transformers", only=names)
    own = [f"packages/{names[0]}", "-m", "not thorough"] if len(names) == 1 else []
    pytest(session, "integration_tests/test_story.py", *own)


@nox.session
def uninstall(session: nox.Session) -> None:
    """Take the libraries out one by one, leaving their caches, until torch is stock."""
    install_wheels(session, f"torch=={NEWEST}.*")
    folder = Path(session.create_tmp()).resolve()
    env = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
    for name in [None, "inductor-device-assert", "fx-meta-propagate", "debug-handle-match"]:
        if name:
            session.run("uv", "pip", "uninstall", "--quiet", "assert-suite", name)
        session.run("python", "integration_tests/with_warm_caches.py", folder, env=env)


@nox.session
def build(session: nox.Session) -> None:
    """Build into dist/ what a release publishes: the packages named, or all."""
    session.install("twine")
    shutil.rmtree(ROOT / "dist", ignore_errors=True)
    for name in session.posargs or [package.name for package in PACKAGES]:
        session.run("uv", "build", "--quiet", "--no-sources", "-o", "dist", f"packages/{name}")
    session.run("twine", "check", "--strict", "dist/*")
    for wheel in ROOT.glob("dist/*.whl"):
        files = {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
        if missing := {"py.typed", "LICENSE"} - files:
            session.error(f"{wheel.name} lacks {', '.join(missing)}")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/. A broken link is an error."""
    session.install("mkdocs<2", "mkdocstrings[python]")
    session.run("python", "docs/list_patches.py", "--check")
    session.run("mkdocs", "build", "--strict", "--quiet")


@nox.session
def triton(session: nox.Session) -> None:
    """The generated Triton, run by Triton's interpreter, which needs no GPU."""
    install_wheels(session, f"torch=={NEWEST}.*")
    pytest(session, ASSERT_TESTS, "-k", "cpu", "-m", "not thorough", TRITON_INTERPRET="1")


@nox.session
def executorch(session: nox.Session) -> None:
    """The tests that need ExecuTorch or ONNX Runtime, on the torch that ExecuTorch pins."""
    install_wheels(session, "executorch==1.6.*", "torch==2.15.*", "onnxruntime", "onnxscript")
    pytest(session, "packages", "integration_tests", "-m", "executorch")


@nox.session
def from_git(session: nox.Session) -> None:
    """Install the committed umbrella alone from a git URL, and run its demo elsewhere."""
    session.install(f"assert-suite @ git+{ROOT.as_uri()}#subdirectory=packages/assert-suite")
    session.chdir(session.create_tmp())
    session.run("assert-suite", "demo")
