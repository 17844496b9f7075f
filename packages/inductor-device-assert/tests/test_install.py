"""Loading, unloading and caches. PYTEST_DONT_REWRITE"""

import os
import re
import shutil
import uuid
from pathlib import Path

import inductor_device_assert
import pytest
import torch
from inductor_device_assert import DeviceAssertionError, install, uninstall


def positive(x):
    assert (x > 0).all(), "not positive"
    return x * 2


def error_type(x):
    torch._dynamo.reset()
    with pytest.raises(RuntimeError, match="not positive") as caught:
        torch.compile(positive)(x)
    return caught.type


def test_importing_torch_loads_the_package_but_no_compiler(python):
    python("""
        import sys, torch
        assert "inductor_device_assert" in sys.modules
        assert not {"torch._dynamo", "torch._inductor", "sympy", "triton"} & set(sys.modules)
    """)


@pytest.mark.parametrize(
    "first",
    ["inductor_device_assert", "inductor_device_assert._runtime", "torch._inductor.lowering"],
)
def test_import_order_does_not_matter(python, first):
    python(f"""
        import warnings
        warnings.filterwarnings("error", "inductor-device-assert")
        import {first}
        import torch._inductor.compile_fx
        from torch._inductor.codegen.common import custom_backend_passes
        assert "inductor_device_assert" in custom_backend_passes
    """)


def test_uninstall_restores_stock_and_install_is_idempotent():
    bad = -torch.ones(3)
    assert error_type(bad) is DeviceAssertionError
    uninstall()
    uninstall()
    try:
        assert error_type(bad) is RuntimeError
        assert not hasattr(torch._inductor.graph.GraphLowering.run_node, "__wrapped__")
    finally:
        install()
        install()
    assert error_type(bad) is DeviceAssertionError


def test_a_hook_that_does_not_fit_warns_once_and_leaves_stock(monkeypatch):
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen

    uninstall()
    try:
        with monkeypatch.context() as patch, pytest.warns(RuntimeWarning) as warned:
            patch.delattr(PythonWrapperCodegen, "add_benchmark_harness")
            install()
        assert len(warned) == 1 and "add_benchmark_harness" in str(warned[0].message)
        assert error_type(-torch.ones(3)) is RuntimeError
    finally:
        install()


@pytest.mark.parametrize("change", ["self, node, extra", "self", "self, renamed"])
def test_a_changed_signature_warns_once_and_leaves_stock(monkeypatch, change):
    from torch._inductor.graph import GraphLowering

    uninstall()
    try:
        with monkeypatch.context() as patch, pytest.warns(RuntimeWarning) as warned:
            patch.setattr(GraphLowering, "run_node", eval(f"lambda {change}: None"))
            install()
        assert len(warned) == 1 and "run_node" in str(warned[0].message)
        assert all("does not fit" in state for state in inductor_device_assert.status().values())
        assert error_type(-torch.ones(3)) is RuntimeError
    finally:
        install()


def test_a_changed_function_that_a_hook_calls_breaks_no_compile(monkeypatch):
    from inductor_device_assert._lowering import primitives

    def program(x):
        assert (x > 0).all(), uuid.__name__
        assert (x < 9).all(), "large"
        return x * 2

    monkeypatch.setattr(primitives, "elementwise", lambda x, dtype, function, new_parameter: None)
    try:
        with (
            torch._inductor.config.patch(force_disable_caches=True),
            pytest.warns(RuntimeWarning, match="inductor-device-assert is off") as warned,
        ):
            assert torch.compile(program)(torch.ones(2)).tolist() == [2, 2]
        assert sum("is off" in str(warning.message) for warning in warned) == 1
    finally:
        install()


def test_on_an_unknown_python_capture_stands_aside(python):
    python("""
        import torch
        from inductor_device_assert import _install

        # Only the package is to believe this.
        _install.uninstall()
        from inductor_device_assert._capture import flow

        flow.IS_KNOWN_PYTHON = False
        _install.install()

        def program(x):
            assert (x < 9).all(), "large"
            if (x < 0).any():
                raise KeyError("negative")

        def outcome(value):
            try:
                torch.compile(program)(torch.tensor([value]))
            except Exception as error:
                return type(error).__name__, hasattr(error, "lineno")

        assert outcome(10.0) == ("DeviceAssertionError", True)
        assert outcome(-1.0) == ("KeyError", False)
    """)


def test_a_model_with_no_assert_gets_stocks_code(device, generated_code):
    def program(w, i):
        loss = torch.nn.functional.cross_entropy(w[i].softmax(-1) @ w, i)
        w.data.mul_(2)
        return loss

    def train():
        w = torch.ones(8, 8, device=device, requires_grad=True)
        torch.compile(program)(w, torch.arange(8, device=device)).backward()

    def code():
        with torch._inductor.config.patch(force_disable_caches=True):
            return re.sub(r"# AOT ID.*|# kernel path.*", "", generated_code(train, disable=True))

    ours = code()
    uninstall()
    try:
        assert code() == ours
    finally:
        install()


CACHED = """
    import torch
    from torch._dynamo.utils import counters

    @torch.compile
    def program_{name}(x):{padding}
        assert (x > 0).all(), "{name}"
        return x * 2

    program_{name}(torch.ones(3))
    try:
        program_{name}(-torch.ones(3))
    except RuntimeError as error:
        hits = counters["inductor"]["fxgraph_cache_hit"]
        hits += counters["dynamo_cache"]["dynamo_cache_hit"]
        print(type(error).__name__, getattr(error, "lineno", None), "hit" if hits else "miss")
"""
ABSENT = {"INDUCTOR_DEVICE_ASSERT": "0"}


@pytest.fixture
def cached(python):
    """Runs one program again and again. A new name is quicker than a new cache directory."""
    name = uuid.uuid4().hex

    def run(padding="", **env):
        return python(CACHED.format(name=name, padding=padding), **env).stdout.strip()

    return run


def test_inductors_caches_are_never_stale(cached, tmp_path):
    upgraded = tmp_path / "upgraded" / "inductor_device_assert"
    shutil.copytree(Path(inductor_device_assert.__file__).parent, upgraded)
    with (upgraded / "_error.py").open("a") as source:
        source.write("# A new version.\n")

    assert cached() == "DeviceAssertionError 7 miss"
    assert cached() == "DeviceAssertionError 7 hit"
    assert cached(**ABSENT) == "RuntimeError None miss"
    path = os.pathsep.join([str(upgraded.parent), os.environ.get("PYTHONPATH", "")])
    assert cached(PYTHONPATH=path) == "DeviceAssertionError 7 miss"
    assert cached(padding="\n") == "DeviceAssertionError 8 miss"


def test_dynamos_precompile_cache_is_never_stale(cached):
    precompile = {"TORCH_CACHING_PRECOMPILE": "1"}
    assert cached(**precompile, **ABSENT) == "RuntimeError None miss"
    assert cached(**precompile) == "DeviceAssertionError 7 miss"
    assert cached(**precompile, padding="\n").startswith("DeviceAssertionError 8")
