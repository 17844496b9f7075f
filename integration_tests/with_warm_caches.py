"""Run by `nox -s uninstall` each time a library has gone, with one folder and one set of caches.

The first run saves a program. Every run must load it, and compile as its own libraries say.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import torch


class Model(torch.nn.Module):
    def forward(self, x):
        assert (x > 0).all(), "not positive"
        torch._check(x.sum().long().item() < 77, lambda: "too large")
        return x * 2


def raised_by(function, x):
    try:
        function(x)
    except RuntimeError as error:
        return error
    raise SystemExit(f"{x} was accepted")


def positive(x):
    assert (x > 0).all(), "not positive"
    return x * 2


saved, x = Path(sys.argv[1], "model.pt2"), torch.ones(4)
if find_spec("assert_suite"):
    torch.export.save(torch.export.export(Model(), (x,)), saved)
loaded = torch.export.load(saved).module()
assert torch.equal(loaded(x), x * 2)
assert "not positive" in str(raised_by(loaded, -x))
assert "too large" in str(raised_by(loaded, x * 99))

compiled = torch.compile(positive, fullgraph=True)
assert torch.equal(compiled(x), x * 2)
expected = "DeviceAssertionError" if find_spec("inductor_device_assert") else "RuntimeError"
assert type(raised_by(compiled, -x)).__name__ == expected
