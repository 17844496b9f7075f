"""The private parts of `torch.compile`: its settings, and its stages one by one."""

import contextlib
import functools
import importlib
import inspect
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.fx import GraphModule

from .._errors import InputError

#: The stages after Dynamo, in order. Compiling "up to" one runs the graph that it leaves in eager.
STAGES = ("aot_autograd", "decomposition", "inductor_pass", "codegen")
_CONFIGS = ("torch._dynamo.config", "torch._functorch.config", "torch._inductor.config")
#: The homes of the functions that Dynamo's checkpoint op runs.
_TRACED = ("torch._higher_order_ops", "torch.fx")
_PRECISIONS = ("cuda.matmul", "cudnn.conv", "mkldnn.matmul", "mkldnn.conv")


@dataclass(frozen=True)
class Compiler:
    """`torch.compile` with these keywords, as far as `stage`."""

    settings: Mapping[str, Any]
    stage: str = "codegen"
    #: Inductor's options that we add to the user's.
    extra: Mapping[str, Any] | None = None

    @contextlib.contextmanager
    def __call__(self, function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
        from torch._inductor import config

        settings = dict(self.settings)
        patches = dict(self.extra or {})
        staged: Any = contextlib.nullcontext()
        if self.stage != "codegen":
            patches |= self.options | {"fx_graph_cache": False}
            settings, staged = self.tracing, in_place_of_inductor(_backend(self.stage))
        with afresh(), config.patch(patches), staged:
            yield torch.compile(function, **settings)

    @property
    def tracing(self) -> dict[str, Any]:
        """The keywords that Dynamo reads."""
        return {key: value for key, value in self.settings.items() if key in _TRACING}

    @property
    def options(self) -> dict[str, Any]:
        from torch._inductor import list_mode_options

        mode, given = self.settings.get("mode") or "default", self.settings.get("options") or {}
        named = {key.replace("-", "_"): v for key, v in given.items() if key != "guard_filter_fn"}
        return list_mode_options(mode) | named | dict(self.extra or {})

    def run_graph(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        """Compile a graph of ATen ops, which needs no Dynamo, and run it once."""
        from torch._inductor.compile_fx import compile_fx

        aten = torch.ops.aten
        for node in module.graph.nodes:  # Its traced values belong to another fake mode.
            node.meta = {}
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default  # A decomposition may give other strides.
        module.recompile()
        options = self.options | {"triton.cudagraphs": False, "freezing": False}
        compiled: Any = compile_fx(module, inputs, config_patches=options)
        return compiled(*inputs)


_TRACING = ("fullgraph", "dynamic")


def _backend(stage: str) -> Any:
    from torch._inductor.compile_fx import compile_fx

    if stage == "inductor_pass":
        return functools.partial(compile_fx, inner_compile=_after_passes)
    name = "aot_eager" if stage == "aot_autograd" else "aot_eager_decomp_partition"
    return torch._dynamo.lookup_backend(name)


def _after_passes(module: GraphModule, inputs: Any, **kwargs: Any) -> Any:
    """In place of Inductor's code generation: apply its last passes, and run the graph as it is."""
    from torch._functorch.aot_autograd import make_boxed_func
    from torch._inductor import compile_fx as steps
    from torch._inductor.virtualized import V

    steps.view_to_reshape(module)
    with torch.no_grad():
        mode = steps.fake_tensor_prop(module, inputs)
    with V.set_fake_mode(mode):
        steps._recursive_post_grad_passes(module, is_inference=kwargs.get("is_inference", False))
    module.recompile()
    return make_boxed_func(module.forward)


@contextlib.contextmanager
def afresh() -> Iterator[None]:
    """Dynamo would reuse what it compiled before, and what it learnt about changing sizes."""
    torch.compiler.reset()
    try:
        yield
    finally:
        torch.compiler.reset()


@contextlib.contextmanager
def forcing_eager() -> Iterator[None]:
    """Bypass what the user has compiled, but not what `torch.cond` and its kin compile in eager.

    They find the tensors in their closures that way, which would otherwise get no gradient.
    """

    def compile(*args: Any, **kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        is_torchs = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
        if is_torchs and kwargs.get("fullgraph"):
            return torch.compiler.set_stance("default")(compiled)
        return compiled

    original = torch.compile
    patch = mock.patch.object(torch, "compile", compile)
    with torch.compiler.set_stance("force_eager"), patch, faithful_checkpoints():
        yield


def faithful_checkpoints() -> Any:
    """A context in which a checkpoint in one of Dynamo's graphs draws the same numbers again.

    Dynamo's op leaves that to AOTAutograd, so in eager its gradients are wrong after a dropout.
    """
    from torch.utils import checkpoint

    def steps(function: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(function, *args, **kwargs)
        if str(getattr(function, "__module__", "")).startswith(_TRACED):
            given.arguments["preserve_rng_state"] = True
        return original(*given.args, **given.kwargs)

    name = "_checkpoint_without_reentrant_generator"
    name += "_impl" * hasattr(checkpoint, f"{name}_impl")  # Newer versions call this one.
    original = getattr(checkpoint, name)
    return mock.patch.object(checkpoint, name, steps)


def numpy_stream() -> Any:
    """A context in which Dynamo leaves `numpy.random` to NumPy, and does not draw with torch."""
    return torch._dynamo.config.patch(use_numpy_random_stream=True)


def in_place_of_inductor(backend: Callable[[GraphModule, Any], Any]) -> Any:
    """A context that also reaches the functions that the user has compiled, inside this one."""

    from torch._inductor import config

    def call(wrapper: Any, module: GraphModule, inputs: Any, **_: Any) -> Any:
        with config.patch(wrapper.config):
            return backend(module, inputs)

    return mock.patch.object(torch._TorchCompileInductorWrapper, "__call__", call)


def uncompiled(function: Any) -> Any:
    """What `torch.compile` was given, if `function` is its result."""
    from torch._dynamo.eval_frame import OptimizedModule, innermost_fn

    if isinstance(function, types.MethodType):
        inner = uncompiled(function.__func__)
        return (
            function if inner is function.__func__ else types.MethodType(inner, function.__self__)
        )
    return function._orig_mod if isinstance(function, OptimizedModule) else innermost_fn(function)


def is_compilers(value: Any) -> bool:
    """Whether it is one of the compiler's own objects, other than a compiled module."""
    is_inside = str(type(value).__module__).startswith(("torch._dynamo", "torch._inductor"))
    return is_inside and not isinstance(value, torch.nn.Module)


def settings_of(function: Any) -> dict[str, Any]:
    """The keywords that `torch.compile` was given, if `function` is its result."""
    from torch._dynamo.eval_frame import OptimizeContext
    from torch._inductor import config

    if isinstance(function, torch.nn.Module):  # `Module.compile` keeps its result here.
        function = function._compiled_call_impl or function
    function = function.__func__ if isinstance(function, types.MethodType) else function
    if uncompiled(function) is function:
        return {}
    context = getattr(function, "dynamo_ctx", None)
    if context is None:
        cells = (cell.cell_contents for cell in function.__closure__ if cell != types.CellType())
        context = next((value for value in cells if isinstance(value, OptimizeContext)), None)
    if context is None:
        return {}
    backend: Any = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    if isinstance(backend, torch._TorchCompileWrapper):
        raise InputError(
            f"the reference is compiled with the backend {backend.compiler_name}, which is not"
            " Inductor. To check it on Inductor, pass it as it was before torch.compile"
        )
    with warnings.catch_warnings(action="ignore"):
        usual = config.get_config_copy()
    options = {k: v for k, v in (context.compiler_config or {}).items() if v != usual.get(k, v)}
    return {"dynamic": context._dynamic, "options": options}


@functools.cache
def warm_up() -> None:
    """Do once what the first compilation in a process does, or else every child would."""
    from torch._inductor import codecache, compile_fx, cpu_vec_isa  # noqa: F401

    codecache.torch_key()
    cpu_vec_isa.pick_vec_isa()


def forget_threads() -> None:
    """In a forked child, Inductor's pool would wait for threads that only the parent has."""
    if module := sys.modules.get("torch._inductor.async_compile"):
        module.AsyncCompile.pool.cache_clear()


def switches() -> str:
    """Python that gives another process the compiler's settings, and the precision of products."""
    lines = []
    for name in filter(sys.modules.__contains__, _CONFIGS):
        config = sys.modules[name]
        with warnings.catch_warnings(action="ignore"):  # Some are deprecated.
            values = {key: getattr(config, key) for key, e in config._config.items() if not e.alias}
        for key, value in values.items():
            if is_literal(value) and value != config._config[key].default:
                lines += [f"import {name}", f"{name}.{key} = {value!r}"]
    for name in _PRECISIONS:
        precision = functools.reduce(getattr, name.split("."), torch.backends).fp32_precision
        if precision != ("tf32" if name == "cudnn.conv" else "none"):
            lines += ["import torch", f"torch.backends.{name}.fp32_precision = {precision!r}"]
    return "\n".join(dict.fromkeys(lines))


def custom_passes() -> list[str]:
    """Inductor's options that have been set to functions, which `switches` can't write."""
    config: Any = importlib.import_module("torch._inductor.config")
    unset = (key for key, entry in config._config.items() if entry.default is None)
    with warnings.catch_warnings(action="ignore"):
        values = {key: getattr(config, key) for key in unset}
    return [key for key, value in values.items() if not is_literal(value)]


def options_set(options: Mapping[str, Any]) -> Any:
    from torch._inductor import config

    return config.patch(dict(options))


def is_literal(value: Any) -> bool:
    """Whether `repr(value)` is Python that needs no import."""
    if type(value) is dict:
        return all(map(is_literal, value.items()))
    if type(value) in (list, tuple):
        return all(map(is_literal, value))
    return type(value) in (bool, int, str, type(None)) or (
        type(value) is float and abs(value) < float("inf")
    )


def mark_dynamic(value: Any, dims: Sequence[int]) -> None:
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(value, dim)
