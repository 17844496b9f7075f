"""What fx-meta-propagate costs, as ratios to stock torch from one interleaved run.

python benchmarks/metadata_overhead.py [--rounds N] [--only tracing|calls]      needs transformers
"""

import argparse
import compileall
import contextlib
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from unittest import mock

import fx_meta_propagate
import torch
from torch.export import Dim
from torch.fx.traceback import annotate
from transformers import LlamaConfig, LlamaModel

# The package's whole share of `import torch`, timed apart from the noise of the rest.
AUTOLOAD = """
import time, torch
start = time.process_time()
from fx_meta_propagate._hooks import autoload
autoload()
print(time.process_time() - start)
"""


class Llama(torch.nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        config = LlamaConfig(
            num_hidden_layers=layers,
            hidden_size=64,
            intermediate_size=128,
            num_attention_heads=4,
            vocab_size=256,
            use_cache=False,
        )
        self.model = LlamaModel(config).eval()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        with annotate({"stage": 0}):
            return self.model(tokens).last_hidden_state


class Checks(torch.nn.Module):
    def forward(self, x: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        for count in counts.unbind():
            n = count.item()
            torch._check(n <= 100, lambda: "too many")
            x = x * n
        return x


class Small(torch.nn.Module):
    """So little work that a call is nearly all overhead: a guard, a check and an index."""

    def __init__(self) -> None:
        super().__init__()
        self.table = torch.nn.Embedding(10, 4)

    def forward(self, x: torch.Tensor, ids: torch.Tensor, count: torch.Tensor) -> object:
        n = count.item()
        torch._check(n <= x.shape[0], lambda: f"{n} is too many")
        return x.reshape(10, -1) * n, self.table(ids)


class Lowering(BaseException):
    """Stops a compilation."""


def at_depth(depth: int, work: Callable[[], object]) -> object:
    """CPython's speed depends on where its stack chunks end, so each round has a new depth."""
    return at_depth(depth - 1, work) if depth else work()


def compare(name: str, prepare: Callable[[], Callable[[], object]], rounds: int) -> None:
    """Time what `prepare` returns, with the hooks off and on in turn."""
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for i in range(rounds + 1):
        for hooked in (False, True) if i % 2 else (True, False):
            (fx_meta_propagate.install if hooked else fx_meta_propagate.uninstall)()
            torch._dynamo.reset()
            work = prepare()
            gc.collect()
            start = time.process_time()
            at_depth(17 * i % 200, work)
            seconds[hooked].append(time.process_time() - start)
    stock, ours = seconds[False][1:], seconds[True][1:]  # the first round warms up
    ratio = statistics.median(b / a for a, b in zip(stock, ours, strict=True))
    print(f"{name:<44}{statistics.median(stock):>8.3f} s{ratio:>9.3f}", flush=True)


def compare_calls(name: str, build: Callable[[], Callable[[], object]], rounds: int) -> None:
    """Time short bursts of calls. Each side is built twice, in case one copy is lucky in memory."""
    switch = {False: fx_meta_propagate.uninstall, True: fx_meta_propagate.install}
    sides = []
    for hooked in (False, True, True, False):
        switch[hooked]()
        sides.append((hooked, build()))
    start = time.process_time()
    for _ in range(20):
        sides[0][1]()
    burst = max(1, int(0.004 * 20 / (time.process_time() - start)))
    seconds: dict[bool, list[float]] = {False: [], True: []}
    gc.disable()
    for i in range(rounds):
        for hooked, call in sides[i % 4 :] + sides[: i % 4]:
            switch[hooked]()
            call()
            start = time.process_time()
            for _ in range(burst):
                call()
            seconds[hooked].append((time.process_time() - start) / burst)
    gc.enable()
    pairs = list(zip(seconds[False], seconds[True], strict=True))
    stock = 1e6 * statistics.median(seconds[False])
    ratio = statistics.median(b / a for a, b in pairs)
    added = 1e6 * statistics.median(b - a for a, b in pairs)
    print(f"{name:<44}{stock:>7.1f} us{ratio:>9.3f}{added:>+8.2f} us", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", choices=["tracing", "calls"])
    options = parser.parse_args()
    rounds = options.rounds
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    llama, tokens = Llama(8), (torch.randint(256, (2, 16)),)
    checks, counts = Checks(), (torch.ones(4), torch.ones(50, dtype=torch.int64))
    small = (torch.ones(40), torch.tensor([1, 2]), torch.tensor(3))

    def export_llama(strict: bool = False) -> torch.export.ExportedProgram:
        return torch.export.export(llama, tokens, strict=strict)

    def export_dynamic_llama(strict: bool = False) -> torch.export.ExportedProgram:
        shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC(max=128)},)
        return torch.export.export(llama, tokens, dynamic_shapes=shapes, strict=strict)

    def export_checks() -> torch.export.ExportedProgram:
        return torch.export.export(checks, counts)

    def export_small() -> torch.export.ExportedProgram:
        shapes = ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}, None)
        return torch.export.export(Small(), small, dynamic_shapes=shapes)

    def ahead_of_time(program: torch.export.ExportedProgram) -> Callable[..., object]:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "model.pt2")
            torch._inductor.aoti_compile_and_package(program, package_path=path)
            return torch._inductor.aoti_load_package(path)

    def compile_llama() -> None:
        """Dynamo, AOTAutograd and Inductor's graph passes."""
        with (
            mock.patch("torch._inductor.graph.GraphLowering.run", side_effect=Lowering),
            torch._inductor.config.patch(force_disable_caches=True),
            contextlib.suppress(Lowering),
            torch.no_grad(),
        ):
            torch.compile(llama)(*tokens)

    print(f"{'torch ' + torch.__version__:<44}{'stock':>10}{'ratio':>9}")
    if options.only != "calls":
        compare("export, 8-layer Llama", lambda: export_llama, rounds)
        compare("strict export", lambda: partial(export_llama, strict=True), rounds)
        compare("export, dynamic shapes", lambda: export_dynamic_llama, rounds)
        compare("strict, dynamic", lambda: partial(export_dynamic_llama, strict=True), rounds)
        compare("run_decompositions", lambda: export_llama().run_decompositions, rounds)
        compare("making its module()", lambda: export_llama().module, rounds)
        compare("torch.compile, up to lowering", lambda: compile_llama, rounds)
        compare("export, 50 checks", lambda: export_checks, rounds)
    for name, make, export, args in (
        ("module(), small model", torch.export.ExportedProgram.module, export_small, small),
        ("module(), 50 checks", torch.export.ExportedProgram.module, export_checks, counts),
        ("unflattened, small model", torch.export.unflatten, export_small, small),
        ("AOTInductor, small model", ahead_of_time, export_small, small),
        ("AOTInductor, 50 checks", ahead_of_time, export_checks, counts),
    ):
        if options.only != "tracing":
            build = lambda m=make, e=export, a=args: partial(m(e()), *a)  # noqa: E731
            compare_calls(f"a call: {name}", build, 10 * rounds)

    compileall.compile_dir(os.path.dirname(fx_meta_propagate.__file__), quiet=1)  # as pip does
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    command = [sys.executable, "-c", AUTOLOAD]
    times = [float(subprocess.check_output(command, env=environment)) for _ in range(5)]
    print(f"added to import torch: {1000 * statistics.median(times):.2f} ms")


if __name__ == "__main__":
    main()
