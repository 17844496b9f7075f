"""What fx-meta-propagate costs, as ratios to stock torch from one interleaved run.

python benchmarks/metadata_overhead.py [--rounds N]      needs transformers
"""

import argparse
import compileall
import contextlib
import gc
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from unittest import mock

import fx_meta_propagate
import torch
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    llama, tokens = Llama(8), (torch.randint(256, (2, 16)),)
    checks, counts = Checks(), (torch.ones(4), torch.ones(50, dtype=torch.int64))

    def export_llama(strict: bool = False) -> torch.export.ExportedProgram:
        return torch.export.export(llama, tokens, strict=strict)

    def call_module() -> Callable[[], object]:
        module = torch.export.export(checks, counts).module()
        return lambda: [module(*counts) for _ in range(300)]

    def compile_llama() -> None:
        """Dynamo, AOTAutograd and Inductor's graph passes. Nothing after them is hooked."""
        with (
            mock.patch("torch._inductor.graph.GraphLowering.run", side_effect=Lowering),
            torch._inductor.config.patch(force_disable_caches=True),
            contextlib.suppress(Lowering),
            torch.no_grad(),
        ):
            torch.compile(llama)(*tokens)

    print(f"{'torch ' + torch.__version__:<44}{'stock':>10}{'ratio':>9}")
    compare("export, 8-layer Llama", lambda: export_llama, rounds)
    compare("strict export", lambda: lambda: export_llama(strict=True), rounds)
    compare("run_decompositions", lambda: export_llama().run_decompositions, rounds)
    compare("torch.compile, up to lowering", lambda: compile_llama, rounds)
    compare("export, 50 checks", lambda: lambda: torch.export.export(checks, counts), rounds)
    compare("300 calls of its module()", call_module, rounds)

    compileall.compile_dir(os.path.dirname(fx_meta_propagate.__file__), quiet=1)  # as pip does
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    command = [sys.executable, "-c", AUTOLOAD]
    times = [float(subprocess.check_output(command, env=environment)) for _ in range(5)]
    print(f"added to import torch: {1000 * statistics.median(times):.2f} ms")


if __name__ == "__main__":
    main()
