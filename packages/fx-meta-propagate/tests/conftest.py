import contextlib
import io
import os
import subprocess
import sys

import fx_meta_propagate
import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    yield
    assert fx_meta_propagate.is_installed()


@pytest.fixture
def stock():
    """A context manager in which torch runs without the hooks."""

    @contextlib.contextmanager
    def without_hooks():
        fx_meta_propagate.uninstall()
        try:
            yield
        finally:
            fx_meta_propagate.install()

    return without_hooks


@pytest.fixture
def operations():
    """A function that lists the function and method calls of a program, subgraphs included."""

    def find(program, name=None):
        root = getattr(program, "graph_module", program)
        graphs = {m.graph: None for m in root.modules() if hasattr(m, "graph")}
        calls = [n for g in graphs for n in g.nodes if n.op in ("call_function", "call_method")]
        return [n for n in calls if name is None or _name(n) == name]

    find.name_of = _name
    return find


def _name(node):
    return getattr(node.target, "__name__", node.target).removeprefix("aten.").split(".")[0]


@pytest.fixture
def reloaded():
    def save_and_load(program):
        file = io.BytesIO()
        torch.export.save(program, file)
        file.seek(0)
        return torch.export.load(file)

    return save_and_load


@pytest.fixture
def python():
    """Run code in a new interpreter, and return what it printed."""

    def run(code, **env):
        done = subprocess.run(
            [sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def marked(request):
    """A function that gives `file.py:line` for the test file's line that ends in `# <mark>`."""
    lines = request.path.read_text(encoding="utf-8").splitlines()

    def place(mark):
        (number,) = [i for i, line in enumerate(lines, 1) if line.endswith(f"# {mark}")]
        return f"{request.path.name}:{number}"

    return place


@pytest.fixture
def raised():
    """A function that makes a call which must fail, and returns the error's text and notes."""

    def call(function, *args, **kwargs):
        with pytest.raises(Exception) as caught:
            function(*args, **kwargs)
        return "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])

    return call


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param
