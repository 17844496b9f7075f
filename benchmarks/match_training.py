"""`compare` on healthy training steps: its false alarms, its time and its memory.

python benchmarks/match_training.py [--device cuda] [--precisions float32,bf16] [model ...]
python benchmarks/match_training.py memory

A step is forward, backward and the optimizer, all in one function. Each timing runs in a fork with
an Inductor cache that holds only what any compilation needs. Needs timm, transformers and Linux.
"""

import argparse
import multiprocessing
import os
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import match_models
import torch
import torch.nn.functional as F
from debug_handle_match import compare
from torch import nn


def vision(name: str, **options: Any) -> tuple[nn.Module, torch.Tensor]:
    import timm

    return timm.create_model(name, num_classes=10, **options), torch.randn(4, 3, 64, 64)


def text(kind: str, **options: Any) -> tuple[nn.Module, torch.Tensor]:
    from transformers import AutoConfig, AutoModelForSequenceClassification

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 500}
    config = AutoConfig.for_model(kind, num_labels=10, pad_token_id=0, **sizes, **options)
    model = AutoModelForSequenceClassification.from_config(config)
    return model, torch.randint(3, 500, (4, 32))


class Recurrent(nn.Module):
    """Dynamo breaks the graph at an LSTM."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(500, 32), nn.Linear(64, 10)
        self.lstm = nn.LSTM(32, 64, batch_first=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.embed(tokens).tanh())[0].amax(1))


def mlp() -> tuple[nn.Module, torch.Tensor]:
    layers = nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10)
    return nn.Sequential(*layers), torch.randn(4, 32)


def encoder() -> tuple[nn.Module, torch.Tensor]:
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(1024, 10)), torch.randn(4, 16, 64)


MODELS: dict[str, Callable[[], tuple[nn.Module, torch.Tensor]]] = {
    "mlp": mlp,
    "lstm": lambda: (Recurrent(), torch.randint(500, (4, 16))),
    "encoder": encoder,
    "resnet": lambda: vision("test_resnet"),
    "efficientnet": lambda: vision("test_efficientnet"),
    "convnext": lambda: vision("test_convnext"),
    "vit": lambda: vision("test_vit", img_size=64, depth=2),
    "bert": lambda: text("bert", intermediate_size=128),
    "gpt2": lambda: text("gpt2"),
    "llama": lambda: text("llama", intermediate_size=128, num_key_value_heads=2),
}
#: The others use SGD with momentum.
ADAMW = ("mlp", "lstm", "encoder", "gpt2")


def training_step(name: str, device: str, half: bool) -> tuple[Any, tuple[torch.Tensor, ...]]:
    torch.manual_seed(0)
    model, batch = MODELS[name]()
    weights = model.to(device).train().parameters()
    optimizer = torch.optim.AdamW(weights) if name in ADAMW else torch.optim.SGD(weights, 0.1, 0.9)

    def step(batch: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=half):
            result = model(batch)
            loss = F.cross_entropy(getattr(result, "logits", result), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, (batch.to(device), torch.randint(10, (4,), device=device))


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def apart(job: Callable[[], Any], seed: Path) -> Any:
    def work() -> None:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(seed, cache := Path(folder, "cache"))
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
            sender.send(job())

    receiver, sender = multiprocessing.Pipe(duplex=False)
    (child := multiprocessing.get_context("fork").Process(target=work)).start()
    sender.close()
    result = receiver.recv()
    child.join()
    return result


def timed(name: str, device: str, half: bool, ours: bool) -> tuple[float, float, Any]:
    step, args = training_step(name, device, half)
    start, used = time.perf_counter(), cpu_seconds()
    result = compare(step, args, backend="inductor") if ours else torch.compile(step)(*args).item()
    return time.perf_counter() - start, cpu_seconds() - used, result


def peak(budget: int | None) -> int:
    """The most MiB that any process held, on 24 layers whose values are 16 MiB each."""
    model = nn.Sequential(*(m for _ in range(12) for m in (nn.Linear(32, 32), nn.Sigmoid())))
    batch = torch.randn(1 << 17, 32)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if budget:
        compare(model, (batch,), backend="inductor", memory_budget=budget << 20).assert_close()
    else:
        torch.compile(model)(batch).sum().backward()
    whom = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return (max(resource.getrusage(who).ru_maxrss for who in whom) - before) >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precisions", default="float32,bf16")
    parser.add_argument("--untimed", action="store_true", help="look only for false alarms")
    options = parser.parse_args()
    match_models.quiet()
    with tempfile.TemporaryDirectory() as root:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = root
        if options.device == "cpu":  # CUDA must not be started before a fork.
            torch.compile(lambda x: x.sin())(torch.ones(2))
        if options.models == ["memory"]:
            for budget in (None, 8192, 512):
                what = f"memory_budget of {budget} MiB" if budget else "one plain compiled step"
                print(f"{what}: +{apart(lambda b=budget: peak(b), Path(root))} MiB", flush=True)
            return
        for name in options.models:
            for precision in options.precisions.split(","):
                given = name, options.device, precision == "bf16"
                wall, cpu, report = apart(lambda g=given: timed(*g, ours=True), Path(root))
                line = (
                    f"{name:13}{precision:8}{len(report.culprits)} culprits in {len(report.rows)}"
                )
                line += f" rows, error {report.output_error:.0e}, {wall:.0f} s"
                if not options.untimed:
                    plain = apart(lambda g=given: timed(*g, ours=False), Path(root))
                    line += (
                        f": {wall / plain[0]:.1f} of a plain step, {cpu / plain[1]:.1f} in CPU time"
                    )
                print(line, flush=True)
                if report.culprits or any("Single ops" in line for line in report.unchecked):
                    print(report, flush=True)


if __name__ == "__main__":
    main()
