"""The part of `assert-suite demo` that shows fx-meta-propagate."""

import textwrap

import fx_meta_propagate
import torch
from torch.fx.traceback import annotate


class Counter(torch.nn.Module):
    def forward(self, mask: torch.Tensor) -> int | float:
        return mask.sum().item()


class Router(torch.nn.Module):
    def forward(self, x: torch.Tensor, n: int) -> torch.Tensor:
        with annotate({"stage": "routing"}):
            torch._check(n <= 77, lambda: f"{n} tokens, but room for 77")
            return x * n


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.counter, self.router = Counter(), Router()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.router(x, self.counter(x > 0))


def _export_and_fail(title: str) -> torch.export.ExportedProgram:
    program = torch.export.export(Model(), (torch.zeros(123),))
    try:
        program.module()(torch.ones(123))
    except RuntimeError as error:
        print(f"{title}\n{textwrap.indent(f'RuntimeError: {error}', '  ')}\n")
    return program


def run() -> None:
    """Fail the same check in an exported model, without the package and with it."""
    was_installed = fx_meta_propagate.is_installed()
    try:
        fx_meta_propagate.uninstall()
        _export_and_fail("A check fails in an exported model. Stock torch says:")
        fx_meta_propagate.install()
        program = _export_and_fail("With fx-meta-propagate:")
        report = fx_meta_propagate.audit(program.run_decompositions())
        print(f"audit(program), after decomposition:\n{textwrap.indent(str(report), '  ')}")
    finally:
        (fx_meta_propagate.install if was_installed else fx_meta_propagate.uninstall)()
