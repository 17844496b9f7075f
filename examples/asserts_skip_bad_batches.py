"""A compiled training step that skips bad batches, and keeps its weights finite."""

import torch
import torch.nn.functional as F

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
weight = torch.zeros(16, 4, device=device)


@torch.compile(fullgraph=True)
def step(x, labels):
    assert ((labels >= 0) & (labels < 4)).all(), "label out of range"
    gradient, loss = torch.func.grad_and_value(lambda w: F.cross_entropy(x @ w, labels))(weight)
    assert gradient.isfinite().all(), "bad gradient"
    weight.sub_(0.5 * gradient)
    return loss


for number in range(6):
    x = torch.randn(64, 16, device=device)
    labels = x[:, :4].argmax(1)
    if number == 2:
        x[0, 0] = torch.nan
    if number == 4:
        labels[0] = 99
    try:
        print(f"batch {number}: loss {step(x, labels).item():.3f}")
    except AssertionError as error:
        print(f"batch {number}: skipped, {error} (line {error.lineno})")

print("weights are finite:", weight.isfinite().all().item())
