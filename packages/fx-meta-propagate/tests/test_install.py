import functools
import importlib
import inspect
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
HOOKED = [(m, path) for m in HOOKS if m.startswith("torch.") for path, _, hook in HOOKS[m] if hook]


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
    return [functools.reduce(getattr, p.split("."), importlib.import_module(m)) for m, p in HOOKED]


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


def changes_of(function):
    """The signatures that a later torch might give to `function`."""
    signature = inspect.signature(function)
    first, *rest = parameters = list(signature.parameters.values())
    kwargs = [each for each in parameters if each.kind is each.VAR_KEYWORD]
    named = [each for each in parameters if each not in kwargs]
    new = inspect.Parameter("new", inspect.Parameter.KEYWORD_ONLY)
    for changed in (
        [first.replace(name="renamed"), *rest],
        [*named, new, *kwargs],
        [*named, new.replace(default=None), *kwargs],
        [new.replace(kind=first.kind), *parameters],
        [first.replace(kind=first.POSITIONAL_ONLY), *rest],
    ):
        bare = [each.replace(annotation=each.empty, default=each.empty) for each in changed]
        yield inspect.Signature(bare)


def install_and_collect_warnings():
    with warnings.catch_warnings(record=True, action="always") as caught:
        install()
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(("module", "path"), HOOKED)
def test_changed_signature_warns_once_and_leaves_torch_stock(module, path, stock):
    hooked_functions()  # This imports every module that has a hook.
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, sys.modules[module])
    with stock(), pytest.MonkeyPatch.context() as patch:
        for signature in changes_of(getattr(owner, name)):
            namespace = {}
            exec(f"def changed{signature}: pass", namespace)
            patch.setattr(owner, name, namespace["changed"])
            originals = hooked_functions()
            (warning,) = install_and_collect_warnings()
            assert f"{module}.{path}" in warning
            assert not is_installed()
            assert hooked_functions() == originals


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (SPLIT, "split_module", None),
        (SPLIT, "split_module", functools.wraps(SPLIT.split_module)(lambda graph: None)),
        (torch.fx.proxy, "_COPY_META_FIELDS", ("custom",)),
    ],
)
def test_other_misfits_warn_once(module, name, value, stock):
    with stock(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, name, value)
        (warning,) = install_and_collect_warnings()
        assert name in warning
        assert not is_installed()


class Checked(torch.nn.Module):
    def forward(self, x):
        n = x.item()
        torch._check(n <= 9)
        return x * n


@pytest.mark.parametrize("strict", [False, True])
def test_change_that_a_wrapper_hides_is_found_during_export(strict, stock):
    from torch.export import _trace

    with stock(), pytest.MonkeyPatch.context() as patch:
        module = sys.modules["torch._export.utils"]
        real = module.insert_deferred_runtime_asserts
        calls = []

        def with_new_keyword(*args, **kwargs):
            calls.append(kwargs.pop("new", None))
            return real(*args, **kwargs)

        defining = sys.modules["torch.fx.passes.runtime_assert"]
        patch.setattr(defining, "insert_deferred_runtime_asserts", with_new_keyword)
        assert not install_and_collect_warnings()
        hooked = defining.insert_deferred_runtime_asserts
        for caller in (module, _trace):
            caller_of = functools.partial(hooked, new=1)
            patch.setattr(caller, "insert_deferred_runtime_asserts", caller_of, raising=False)
        with pytest.warns(RuntimeWarning, match="fx-meta-propagate is off") as caught:
            program = torch.export.export(Checked(), (torch.tensor(2),), strict=strict)
        assert len([w for w in caught if "is off" in str(w.message)]) == 1
        assert not is_installed()
        assert calls.count(1) == 1
    assert program.module()(torch.tensor(3)) == 9
    with pytest.raises(RuntimeError, match="u0 <= 9"):
        program.module()(torch.tensor(10))


def test_changed_result_reaches_the_caller_and_is_computed_once(stock):
    calls = []

    def returns_a_pair(*args, **kwargs):
        calls.append(args)
        return "module", "extra"

    with stock(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(SPLIT, "split_module", returns_a_pair)
        install()
        with pytest.warns(RuntimeWarning, match="split_module doesn't fit"):
            assert SPLIT.split_module(1) == ("module", "extra")
        assert calls == [(1,)]
        assert not is_installed()


def test_errors_of_torch_and_of_the_model_leave_the_hooks_on():
    class Broken(torch.nn.Module):
        def forward(self, x):
            raise TypeError("the model's own")

    with pytest.raises(TypeError, match="the model's own"):
        torch.export.export(Broken(), (torch.ones(1),))
    with pytest.raises(TypeError, match=r"_fix_nn_module_stacks\(\) missing"):
        importlib.import_module("torch.export.unflatten")._fix_nn_module_stacks()
    assert is_installed()


def test_finder_without_find_spec_is_passed_over(monkeypatch):
    watcher = ImportWatcher({"colorsys"}, print)
    monkeypatch.setattr(sys, "meta_path", [watcher, object(), *sys.meta_path])
    assert watcher.find_spec("colorsys", None).name == "colorsys"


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
