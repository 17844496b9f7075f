"""A training loop with no asserts gets two bad batches, says why each is bad, and skips them."""

from __future__ import annotations

import traceback

import torch
from inductor_device_assert import checked
from torch import nn


class Pool(nn.Module):
    def forward(self, words: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return (words * mask).sum(1) / mask.sum(1)


class Sentiment(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.pool, self.head = nn.Embedding(100, 16), Pool(), nn.Linear(16, 2)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        words = self.embed(ids)
        return self.head(self.pool(words, (ids != 0)[..., None]))


def run() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print("inductor-device-assert: training in eager inside `checked()`, with no asserts written")
    torch.manual_seed(0)
    model = Sentiment().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    batches = torch.randint(1, 100, (6, 8, 12), device=device)
    batches[2, 5] = 0  # This sentence is all padding.
    batches[4, 1, 7] = 500

    def show(error: BaseException) -> None:
        print("\n" + "".join(traceback.format_exception_only(error)), end="")

    with checked(model, on_failure=show):
        for ids in batches:
            nn.functional.cross_entropy(model(ids), ids[:, 0] % 2).backward()
            optimizer.step()
            optimizer.zero_grad()

    steps = int(optimizer.state[model.head.bias]["step"])
    intact = all(weight.isfinite().all() for weight in model.parameters())
    print(f"\n{steps} of {len(batches)} steps were made, and the weights are finite: {intact}")
