"""A server loop that survives bad requests, with no asserts written."""

import torch
from inductor_device_assert import DeviceAssertionError
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.score = nn.Embedding(1000, 32), nn.Linear(32, 1)

    def forward(self, ids, weights):
        pooled = (self.embed(ids) * weights[:, None]).sum(0)
        return self.score(pooled / weights.sum())


torch.manual_seed(0)
model = torch.compile(Ranker().to(device).eval(), backend="inductor_checked")
requests = [
    ([1, 2], [1.0, 1.0]),
    ([1, 5000], [1.0, 1.0]),
    ([1, 2], [0.0, 0.0]),
    ([3, 4], [1.0, 2.0]),
]

with torch.inference_mode():
    for ids, weights in requests:
        try:
            score = model(torch.tensor(ids, device=device), torch.tensor(weights, device=device))
            print(f"200 {score.item():.2f}")
        except DeviceAssertionError as error:
            print(f"400 {error} (line {error.lineno})")
