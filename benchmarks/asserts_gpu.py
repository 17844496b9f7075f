"""What a passing `assert y.isfinite().all()` costs on a CUDA GPU, in bfloat16.

python benchmarks/asserts_gpu.py [part of a workload's name ...]        needs transformers

With JAX installed, its checkify is timed in the same rounds as the first two workloads.
"""

import importlib.util
import sys
import time
from functools import cache, partial

import torch
import torch.nn.functional as F
from asserts_timing import (
    compile_alone,
    finite,
    header,
    if_raise,
    overheads,
    row,
    take_turns,
    variants,
)
from inductor_device_assert import DeviceAssertionError, deferred
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

ON_GPU = {"device": "cuda", "dtype": torch.bfloat16}


def swiglu(check, shape=(8192, 8192)):
    a, b = torch.randn(2, *shape, **ON_GPU)
    return partial(compile_alone(lambda a, b: check(F.silu(a) * b)), a, b)


def rms_norm(check, shape=(65536, 4096)):
    def norm(x, weight):
        y = x.float()
        return check((y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight)

    return partial(
        compile_alone(norm), torch.randn(shape, **ON_GPU), torch.ones(shape[1], **ON_GPU)
    )


class Block(nn.Module):
    def __init__(self, width, heads=16):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        sizes = [(1, 3), (1, 1), (1, 8), (4, 1)]
        self.qkv, self.out, self.up, self.down = (
            nn.Linear(i * width, o * width, bias=False) for i, o in sizes
        )

    def forward(self, x, check):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = check(x + self.out(attended.transpose(1, 2).flatten(2)))
        gate, value = self.up(self.norm2(x)).chunk(2, -1)
        return check(x + self.down(check(F.silu(gate) * value)))


def blocks(check, tokens=(8, 1024), mode=None, width=2048):
    with torch.device("cuda"):
        layers = nn.ModuleList(Block(width) for _ in range(8)).bfloat16().requires_grad_(False)

    def forward(x):
        for layer in layers:
            x = layer(x, check)
        return x

    return partial(compile_alone(forward, mode=mode), torch.randn(*tokens, width, **ON_GPU))


def decode(check, width=2048):
    """Each layer writes to its cache before its checks, so a failure would need a second run."""
    with torch.device("cuda"):
        layers = nn.ModuleList(Block(width) for _ in range(8)).bfloat16().requires_grad_(False)
        position = torch.tensor([5])
    for layer in layers:
        layer.register_buffer("cache", torch.zeros(1, 4096, width, **ON_GPU))

    def forward(x, position):
        for layer in layers:
            layer.cache.index_copy_(1, position, x)
            x = layer(x + layer.cache[:, :1], check)
        return x

    x = torch.randn(1, 1, width, **ON_GPU)
    return partial(compile_alone(forward, mode="reduce-overhead"), x, position)


def make_llama(layers, train=False):
    config = LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=layers, num_attention_heads=16
    )
    with torch.device("cuda"):
        return LlamaForCausalLM(config).bfloat16().requires_grad_(train).train(train)


def llama(check, train=False):
    """Checks the output of each layer, and of each projection and norm in it: 41 in all."""
    model = make_llama(4, train)
    for module in model.model.modules():
        if type(module).__name__.endswith(("Linear", "RMSNorm", "Layer")):
            module.register_forward_hook(lambda module, args, output: check(output))

    def forward(ids):
        return model(ids, labels=ids if train else None, use_cache=False)[0]

    ids = torch.randint(model.config.vocab_size, (8, 1024), device="cuda")
    compiled = partial(compile_alone(forward), ids)
    if not train:
        return compiled
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def training_step():
        optimizer.zero_grad()
        loss = compiled()
        loss.backward()
        optimizer.step()
        return loss

    return training_step


@cache
def decoder():
    """The variants share it, so that none has its weights in a better place."""
    model = make_llama(8)
    past = StaticCache(model.config, max_cache_len=1024)
    model(torch.tensor([[5]], device="cuda"), past_key_values=past)
    return model, past


def llama_decode(check):
    """One token with a KV cache and CUDA graphs. The one check is on the logits."""
    (model, past), token = decoder(), torch.tensor([[5]], device="cuda")

    def forward(token):
        logits = model(token, past_key_values=past).logits
        for layer in past.layers:
            layer.cumulative_length.remainder_(1024)
        return check(logits).argmax(-1)

    return partial(compile_alone(forward, mode="reduce-overhead"), token)


WORKLOADS = {
    "SwiGLU, 8192 x 8192": swiglu,
    "RMSNorm, 65536 x 4096": rms_norm,
    "8 blocks, 8 x 1024 tokens": blocks,
    "8 blocks, one token, CUDA graphs": partial(blocks, tokens=(1, 1), mode="reduce-overhead"),
    "Llama, one token, CUDA graphs": llama_decode,
    "Llama, 8 x 1024 tokens": llama,
    "Llama, training step": partial(llama, train=True),
    "SwiGLU, 64 x 1000": partial(swiglu, shape=(64, 1000)),
    "RMSNorm, 30011 x 1000": partial(rms_norm, shape=(30011, 1000)),
}
MAKERS = {name: partial(variants, workload) for name, workload in WORKLOADS.items()} | {
    "one token, `if ...: raise`": partial(
        variants, WORKLOADS["8 blocks, one token, CUDA graphs"], if_raise
    ),
    "one token, a cache, `if ...: raise`": partial(variants, decode, if_raise),
}


JAX = {"SwiGLU, 8192 x 8192": "swiglu", "RMSNorm, 65536 x 4096": "rms_norm"}
TABLES = {
    "Calls follow each other": ["stock", "deferred", "default", "synchronize", "checkify"],
    "The host reads each result": ["stock", "deferred", "default", "block each"],
}


def then_read(step):
    """As a loop that logs its loss, or samples a token, does."""

    def read():
        result = step()
        return (result if result.numel() == 1 else result[(0,) * result.ndim]).item()

    return read


def then_synchronize(step):
    return lambda: (step(), torch.cuda.synchronize())


def in_a_block_each(step):
    def run():
        with deferred():
            return step()

    return run


def timings(steps, peer, rounds):
    """A row of each table. `deferred` is one block around the loop, and `block each` one a call."""

    def finish(name):
        peer.finish() if peer and name in peer.steps else torch.cuda.synchronize()

    timing = {"finish": finish, "rounds": rounds, "seconds": 0.025}
    ours = steps.pop("ours")
    steps |= {"deferred": ours, "default": ours}
    ahead = steps | {"synchronize": then_synchronize(steps["none"])}
    blocks, bases = {"deferred": deferred}, {}
    if peer:
        ahead |= peer.steps
        bases = {"checkify": "jax"}
    reading = {variant: then_read(step) for variant, step in steps.items()}
    reading["block each"] = in_a_block_each(reading["default"])
    return [overheads(table, blocks=blocks, bases=bases, **timing) for table in (ahead, reading)]


def prepare(name):
    steps, peer = MAKERS[name](), None
    if name in JAX and importlib.util.find_spec("jax"):
        peer = importlib.import_module("asserts_jax").Workload(JAX[name])

    def measure():
        tables = zip(
            timings(steps, peer, 8 if "1024 tokens" in name or "training" in name else 20),
            TABLES.values(),
            strict=True,
        )
        return [row(name, *timing, columns) for timing, columns in tables]

    return measure


def time_to_raise():
    compiled, x = compile_alone(lambda x: finite(x * 2)), torch.ones(8192, 8192, **ON_GPU)
    compiled(x)
    x.fill_(torch.nan)
    torch.cuda.synchronize()
    start = time.perf_counter()
    try:
        compiled(x)
    except DeviceAssertionError:
        return time.perf_counter() - start
    raise SystemExit("the check did not fail")


def main(patterns):
    names = [name for name in MAKERS if not patterns or any(p in name for p in patterns)]
    results = take_turns({name: partial(prepare, name) for name in names})
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}")
    for table, (title, columns) in enumerate(TABLES.items()):
        print(f"\n{title}\n{header(*columns)}")
        for name in names:
            print(results[name][table] if name in results else f"{name} failed")
    print(f"Every element of 8192 x 8192 fails: raised after {time_to_raise() * 1e3:.1f} ms")


if __name__ == "__main__":
    main(sys.argv[1:])
