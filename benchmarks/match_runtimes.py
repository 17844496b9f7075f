"""On five small models: is the healthy one clean, and is each of four planted faults blamed first?

python benchmarks/match_runtimes.py onnxruntime|aot_inductor [processes]

It needs timm and transformers. The faults are those of `match_accuracy.py`.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import match_models
import timm
import torch
import transformers
from debug_handle_match import compare
from match_accuracy import draw
from torch.export import export

MODELS = ["test_resnet", "test_vit", "test_convnext", "gpt2", "gpt_neox"]
FAULTS = 4


def build(name):
    torch.manual_seed(0)
    if name.startswith("test_"):
        model, inputs = timm.create_model(name), torch.randn(2, 3, 160, 160)
    else:
        sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = transformers.AutoConfig.for_model(name, vocab_size=500, **sizes)
        config.intermediate_size = 128
        model = match_models.Logits(transformers.AutoModelForCausalLM.from_config(config))
        inputs = torch.randint(500, (2, 16))
    for weight in model.parameters():  # Some start at 0, which would hide the ops before them.
        weight.data += 0.02 * torch.randn_like(weight)
    return model.eval(), (inputs,)


def trial(backend, name, number):
    """Whether the verdict is right. The model with no fault has the number None."""
    match_models.quiet()
    model, args = build(name)
    reference = export(model, args)
    fault = None if number is None else draw(reference, FAULTS)[number]
    found = compare(reference, args, fault and fault.plant(export(model, args)), backend).culprits
    is_right = fault.name in found[0].nodes[:3] if fault and found else not (fault or found)
    if not is_right:
        print(f"  {name}, {fault}: blamed {[row.nodes for row in found[:3]]}", flush=True)
    return is_right


def main(backend, processes=1):
    jobs = list(product(MODELS, [None, *range(FAULTS)]))
    with ProcessPoolExecutor(int(processes), multiprocessing.get_context("spawn")) as pool:
        futures = {job: pool.submit(trial, backend, *job) for job in jobs}
    clean = sum(futures[name, None].result() for name in MODELS)
    first = sum(future.result() for future in futures.values()) - clean
    print(f"{backend}: {clean} of {len(MODELS)} clean; {first} of {FAULTS * len(MODELS)} first")


if __name__ == "__main__":
    main(*sys.argv[1:])
