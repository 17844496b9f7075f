import functools
import importlib
import sys
import warnings

import fx_meta_propagate
import pytest
import torch
import torch.fx.passes.split_module
from fx_meta_propagate import install, is_installed, uninstall
from fx_meta_propagate._hooks.finder import ImportWatcher
from fx_meta_propagate._hooks.table import HOOKS

SPLIT = sys.modules["torch.fx.passes.split_module"]


def test_import_torch_installs_it_and_loads_nothing_heavy(python):
    printed = python(
        "import sys, torch\n"
        "print(sys.modules['fx_meta_propagate'].is_installed())\n"
        "print([m for m in ('sympy', 'torch._dynamo', 'torch._inductor.lowering',"
        " 'fx_meta_propagate._origin') if m in sys.modules])\n"
        "from fx_meta_propagate._hooks import _patches\n"
        "print([(name, p.name) for name, m in list(sys.modules.items()) for p in _patches"
        " if type(m) is type(sys) and vars(m).get(p.name) is p.original])"
    )
    assert printed == "True\n[]\n[]\n"


def test_package_may_come_first_and_autoload_can_be_switched_off(python):
    printed = python(
        "import sys, fx_meta_propagate as f\n"
        "print('torch' in sys.modules)\n"
        "from fx_meta_propagate import audit\n"
        "from torch.fx.passes.split_module import split_module\n"
        "print(f.is_installed())\n"
        "f.install()\n"
        "print(hasattr(split_module, '__wrapped__'))",
        FX_META_PROPAGATE="0",
    )
    assert printed.split() == ["False", "False", "True"]


def hooked_functions():
    rows = [
        (m, path) for m in HOOKS if m.startswith("torch.") for path, _, hook in HOOKS[m] if hook
    ]
    return [functools.reduce(getattr, p.split("."), importlib.import_module(m)) for m, p in rows]


def test_install_is_idempotent_and_uninstall_undoes_it(stock):
    def is_ours(function):
        return "fx_meta_propagate" in getattr(function, "__code__", is_ours.__code__).co_filename

    wrappers = hooked_functions()
    install()
    assert hooked_functions() == wrappers
    with stock():
        uninstall()
        assert hooked_functions() == [wrapper.__wrapped__ for wrapper in wrappers]
        assert not is_ours(torch.export.exported_program.insert_deferred_runtime_asserts)
        assert "debug_handle" not in torch.fx.proxy._COPY_META_FIELDS
        assert not any(isinstance(finder, ImportWatcher) for finder in sys.meta_path)
    assert is_ours(torch.export.exported_program.insert_deferred_runtime_asserts)


def test_every_hook_can_be_loaded():
    for _, _, hook in (row for rows in HOOKS.values() for row in rows if row[2]):
        module, name = hook.split(".")
        assert callable(
            getattr(importlib.import_module(f"fx_meta_propagate._hooks.{module}"), name)
        )


def test_another_wrapper_on_top_survives_uninstall(stock):
    ours = SPLIT.split_module

    def theirs(*args, **kwargs):
        return ours(*args, **kwargs)

    gm = torch.fx.symbolic_trace(lambda x: x + 1)
    SPLIT.split_module = theirs
    with stock():
        try:
            assert SPLIT.split_module is theirs
            assert theirs(gm, gm, lambda node: 0)(1) == 2
        finally:
            SPLIT.split_module = ours.__wrapped__


@pytest.mark.parametrize("changed", [None, lambda module, callback: None])
def test_misfit_warns_once_and_leaves_torch_stock(changed, stock):
    with stock(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(SPLIT, "split_module", changed)
        originals = hooked_functions()
        with warnings.catch_warnings(record=True, action="always") as caught:
            install()
        (warning,) = caught
        assert "torch.fx.passes.split_module.split_module" in str(warning.message)
        assert not is_installed()
        assert hooked_functions() == originals


def test_two_watchers_of_one_module(tmp_path, monkeypatch):
    (tmp_path / "watched_twice.py").write_text("done = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    watchers = [ImportWatcher({"watched_twice"}, seen.append) for _ in range(2)]
    monkeypatch.setattr(sys, "meta_path", [*watchers, *sys.meta_path])
    module = importlib.import_module("watched_twice")
    assert set(seen) == {"watched_twice"} and len(seen) == 2
    assert type(module.__loader__).__name__ == "SourceFileLoader"


def test_public_names():
    assert all(hasattr(fx_meta_propagate, name) for name in fx_meta_propagate.__all__)
