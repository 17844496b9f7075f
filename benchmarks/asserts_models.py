"""Ten models with and without the package: results, graph breaks, compile time and run time.

python benchmarks/asserts_models.py [part of a name ...]        needs transformers and timm

Compile time is this process's CPU time, with the C++ objects cached and the graph caches off. That
leaves out the part which the package can't change, and so overstates its share.
"""

import gc
import sys
import time
from functools import partial

import inductor_device_assert
import timm
import torch
import transformers
from asserts_timing import compile_alone, overheads
from torch._dynamo.utils import counters

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 500}
IDS, IMAGES = torch.randint(3, 500, (2, 32)), torch.randn(2, 3, 64, 64)


def text(kind, decodes=False, **config):
    model = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(kind, **SMALL, **config)
    )
    mask = (torch.arange(32) < torch.tensor([[32], [20]])).long()
    return model, {"input_ids": IDS, "attention_mask": mask} | (
        {"decoder_input_ids": IDS} if decodes else {}
    )


def vision(name, **config):
    return timm.create_model(name, **config), {"x": IMAGES}


MODELS = {
    "BERT": partial(text, "bert"),
    "GPT-2": partial(text, "gpt2"),
    "Llama": partial(text, "llama", intermediate_size=128),
    "T5": partial(text, "t5", decodes=True),
    "BART": partial(text, "bart", decodes=True, decoder_layers=2, decoder_attention_heads=4),
    "Longformer": partial(text, "longformer", attention_window=8),
    "ResNet": partial(vision, "test_resnet"),
    "ViT": partial(vision, "test_vit", img_size=64, depth=2),
    "EfficientNet": partial(vision, "test_efficientnet"),
    "ConvNeXt": partial(vision, "test_convnext"),
}


def compile_once(model, inputs, ours):
    (inductor_device_assert.install if ours else inductor_device_assert.uninstall)()
    step = partial(compile_alone(lambda model: model(**inputs)[0]), model)
    counters.clear()
    gc.collect()
    gc.disable()  # One full collection takes a tenth of a compilation, and falls where it will.
    start = time.process_time()
    result = step()
    spent = time.process_time() - start
    gc.enable()
    return step, result, sum(counters["graph_break"].values()), spent


def measure(model, inputs):
    seconds, breaks, results = {False: [], True: []}, {}, {}
    for ours in (False, True, True, False, False, True):
        torch._dynamo.reset()
        _, results[ours], breaks[ours], spent = compile_once(model, inputs, ours)
        seconds[ours].append(spent)
    torch._dynamo.reset()
    steps = {ours: compile_once(model, inputs, ours)[0] for ours in (False, True)}
    run = overheads(steps, rounds=60, seconds=0.02)[1][True]
    same = torch.equal(results[False], results[True])
    return same, breaks[False], breaks[True], min(seconds[True]) / min(seconds[False]) - 1, run


@torch.no_grad()
def main(patterns):
    torch._inductor.config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False
    print(
        f"torch {torch.__version__}\n"
        f"{'':<14}same result  breaks, stock  breaks, ours  compile      run"
    )
    for name, make in MODELS.items():
        if not patterns or any(pattern in name for pattern in patterns):
            model, inputs = make()
            same, stock, ours, compiling, run = measure(model.eval(), inputs)
            print(
                f"{name:<14}{same!s:>11}{stock:>15}{ours:>14}{compiling:>+9.1%}{run:>+9.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
