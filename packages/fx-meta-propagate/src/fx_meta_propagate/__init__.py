"""Every node of a PyTorch graph knows the line, module and annotation that it came from."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._hooks import install, is_installed, register_key, uninstall

if TYPE_CHECKING:
    from ._audit import Audit, audit
    from ._audit_pass import Finding, PassAudit, audit_pass
    from ._origin import Origin, origin
    from ._propagating import propagating

__all__ = [
    "Audit",
    "Finding",
    "Origin",
    "PassAudit",
    "audit",
    "audit_pass",
    "install",
    "is_installed",
    "origin",
    "propagating",
    "register_key",
    "uninstall",
]

# `import torch` imports this package, so whatever needs torch is loaded on first use.
_LAZY = {
    "Audit": "_audit",
    "audit": "_audit",
    "Finding": "_audit_pass",
    "PassAudit": "_audit_pass",
    "audit_pass": "_audit_pass",
    "Origin": "_origin",
    "origin": "_origin",
    "propagating": "_propagating",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
