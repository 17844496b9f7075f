"""What `checked()` adds to a whole training step with fused AdamW, over plain Inductor.

python benchmarks/checked_cost.py [--peers] [part of a name ...]        needs transformers and timm

On a GPU, the steps use bfloat16 autocast. `--peers` adds the variants that need a compile of their
own: `nan_asserts`, and the `inductor_checked` backend outside any block. `nan_asserts` refuses any
infinity, even in a healthy step. Its cell then says "alarm". The backend waits at the end of each
graph, forward and backward, and "its waits" is plain Inductor that does the same. "Two waits" waits
later: after the loss, and after `backward()`.
"""

import sys
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import checked_models as models
import torch
from asserts_timing import overheads, take_turns
from inductor_device_assert import checked
from torch._inductor.output_code import CompiledFxGraph

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
MODELS = {
    "ResNet-26": models.resnet,
    "BERT": partial(models.encoder, "bert"),
    "Llama": partial(models.decoder, "llama"),
    "Qwen3, by layer": partial(models.decoder, "qwen3", layers=16),
    "ViT": models.vit,
    "recommender": models.recommender,
}
COLUMNS = ["checked", "gradients", "anomaly", "nan_asserts", "backend", "its waits", "two waits"]


def finish(*_):
    torch.cuda.synchronize() if ON_GPU else None


def wait_in_each_graph():
    original = CompiledFxGraph.__call__

    def call(graph, inputs):
        outputs = original(graph, inputs)
        finish()
        return outputs

    return patch.object(CompiledFxGraph, "__call__", call)


def compiler(model, by_layer, **options):
    """Returns a function that gives the model, compiled in this way."""
    if not by_layer:
        compiled = torch.compile(model, **options)
        return lambda: compiled
    layers = {layer: torch.compile(layer._call_impl, **options) for layer in model.model.layers}

    def switch():
        for layer, compiled in layers.items():
            vars(layer)["_compiled_call_impl"] = compiled  # As `layer.compile()` does.
        return model

    return switch


def variants(name, with_peers, size="gpu" if ON_GPU else "cpu"):
    with torch.device(DEVICE):
        model, loss_of = MODELS[name](size)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    found_inf = torch.zeros((), device=DEVICE)

    def step(compiled, after_forward=lambda: None, before_step=lambda: None):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU):
            loss = loss_of(compiled())
        after_forward()
        loss.backward()
        before_step()
        optimizer.step()

    def test_gradients():
        norm = torch.nn.utils.get_total_norm(
            w.grad for w in model.parameters() if w.grad is not None
        )
        found_inf.copy_(~norm.isfinite())

    compile = partial(compiler, model, "by layer" in name)
    plain = partial(step, compile())
    steps = {"none": plain, "checked": plain, "anomaly": plain}
    steps["gradients"] = partial(plain, before_step=test_gradients)
    if with_peers:
        steps["nan_asserts"] = partial(step, compile(options={"nan_asserts": True}))
        steps["backend"] = partial(step, compile(backend="inductor_checked"))
        steps["its waits"] = plain
        steps["two waits"] = partial(plain, after_forward=finish, before_step=finish)
    blocks = {"checked": partial(checked, model), "anomaly": torch.autograd.detect_anomaly}
    return steps, blocks | {"its waits": wait_in_each_graph}


def prepare(name, with_peers):
    steps, blocks = variants(name, with_peers)
    memory, alarms = {}, {}
    if with_peers:
        try:
            steps["nan_asserts"]()
        except AssertionError:
            del steps["nan_asserts"]
            alarms["nan_asserts"] = "alarm"
    for variant, step in steps.items():
        with blocks.get(variant, nullcontext)():
            step()
            step()
            torch.cuda.reset_peak_memory_stats() if ON_GPU else None
            for _ in range(4):
                step()
            memory[variant] = torch.cuda.max_memory_allocated() if ON_GPU else 1
    torch.cuda.empty_cache()

    def measure():
        timing = {"blocks": blocks, "finish": finish}
        slow = {v: steps[v] for v in ("none", "anomaly", "nan_asserts") if v in steps}
        fast = {v: step for v, step in steps.items() if v == "none" or v not in slow}
        base, costs = overheads(fast, rounds=8, seconds=0.25, **timing)
        costs |= overheads(slow, rounds=2, seconds=0.01, **timing)[1]
        torch.cuda.empty_cache()
        cells = [f"{costs[c]:+.1%}" if c in costs else alarms.get(c, "") for c in COLUMNS]
        cells.append(f"{memory['checked'] / memory['none'] - 1:+.1%}" if ON_GPU else "")
        return f"{name:<18}{base * 1e3:>9.1f}" + "".join(f"{cell:>12}" for cell in cells)

    return measure


def main(arguments):
    patterns = [argument for argument in arguments if argument != "--peers"]
    names = [name for name in MODELS if not patterns or any(p in name for p in patterns)]
    jobs = {name: partial(prepare, name, "--peers" in arguments) for name in names}
    rows = take_turns(jobs) if ON_GPU else {name: job()() for name, job in jobs.items()}
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name() if ON_GPU else 'CPU'}")
    print(f"{'':<18}{'none, ms':>9}" + "".join(f"{c:>12}" for c in [*COLUMNS, "memory"]))
    for name in names:
        print(rows.get(name, f"{name} failed"))


if __name__ == "__main__":
    main(sys.argv[1:])
