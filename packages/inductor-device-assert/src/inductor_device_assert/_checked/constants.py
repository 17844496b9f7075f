"""Buffers of floats that are too large to copy in each step. Most are constant tables.

Such a buffer's value is kept once, on the host. A checksum tells whether it has changed, as
`_version` does not count a write through `.data`.
"""

from __future__ import annotations

import torch

from .floats import dense

_RUN = 1021
"""How many elements one sum covers. It is odd, so that equal changes to them all can't cancel."""
_INTEGERS = {2: torch.int16, 4: torch.int32}


class Constant:
    def __init__(self, x: torch.Tensor) -> None:
        self.value, self._sums = x.detach().to("cpu", copy=True), _checksum(x)
        self._kind = x.shape, x.dtype, x.device

    def fits(self, x: torch.Tensor) -> bool:
        return self._kind == (x.shape, x.dtype, x.device)

    def equals(self, x: torch.Tensor) -> bool:
        return self.fits(x) and torch.equal(_checksum(x), self._sums)


def _checksum(x: torch.Tensor) -> torch.Tensor:
    """Sums in the elements' own width need no copy of the tensor."""
    bits = dense(x.detach().resolve_conj()).view(-1).view(_INTEGERS.get(x.itemsize, torch.int64))
    whole = len(bits) - len(bits) % _RUN
    return torch.cat([bits[:whole].view(-1, _RUN).sum(1, dtype=bits.dtype), bits[whole:]])
