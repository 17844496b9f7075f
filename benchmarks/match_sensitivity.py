"""`sensitivity` beside sweeps that try one quantizer at a time, on pretrained models.

python benchmarks/match_sensitivity.py [part of a name ...]

It needs ExecuTorch, timm, transformers and scikit-learn, and downloads the models. Each method
ranks the layers on some inputs. The model is then quantized anew with the top ones in float, and
judged on other inputs. "Only" switches one quantizer on at a time, and "all but" switches one off.
"""

import copy
import math
import random
import runpy
import sys
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import timm
import torch
import transformers
from debug_handle_match import sensitivity
from torch.export import Dim, export
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

ROOT = Path(__file__).parents[1]
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "match_mobilenet.py"))
TOPS = (2, 4, 8)


@torch.no_grad()
def sqnr(run, batches, expected):
    noise = sum((run(batch) - y).square().sum() for batch, y in zip(batches, expected, strict=True))
    return 10 * math.log10(sum(y.square().sum() for y in expected) / noise.clamp_min(1e-30))


class Pt2e:
    """Static int8 for XNNPACK. A quantizer is a `quantize_per_tensor` with its dequantizes."""

    def __init__(self, name):
        self.model = timm.create_model(name, pretrained=True).eval().requires_grad_(False)
        self.seen, self.unseen = map(EXAMPLE["photos"], (32, 64))
        self.reference = export(self.model, (self.seen[0],), dynamic_shapes=({0: Dim.AUTO},))
        self.quantized = self.without(set())

    def run(self, model, batch):
        return model(batch)

    def without(self, nodes):
        return EXAMPLE["quantize"](self.reference, self.seen, lambda node: node.name not in nodes)

    def names(self, layer):
        return layer.nodes

    def trials(self, only):
        """Each gives the names to leave in float, and a model with that quantizer switched."""
        graph, op = self.quantized.graph, torch.ops.quantized_decomposed.quantize_per_tensor.default
        for number, node in enumerate(graph.find_nodes(op="call_function", target=op)):
            trial = torch.fx.GraphModule(self.quantized, copy.deepcopy(graph))
            for at, other in enumerate(trial.graph.find_nodes(op="call_function", target=op)):
                if (at == number) != only:
                    for back in list(other.users):
                        back.replace_all_uses_with(other.args[0])
                        trial.graph.erase_node(back)
                    trial.graph.erase_node(other)
            trial.recompile()
            readers = (reader.name for back in node.users for reader in back.users)
            yield [node.args[0].name, *readers], trial


class Torchao:
    """Dynamic int8 by `quantize_`, on the text of Python's help. A quantizer is a linear layer."""

    def __init__(self, name):
        self.model = self.reference = transformers.AutoModel.from_pretrained(name).eval()
        text = " ".join(topics.values())[:50_000]
        ids = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
        windows = [ids[at : at + 64] for at in random.sample(range(len(ids) - 64), 96)]
        batches = [{"input_ids": x} for x in torch.tensor(windows).split(8)]
        self.seen, self.unseen = batches[:8], batches[8:]
        self.quantized = self.without(set())

    def run(self, model, batch):
        return model(**batch).last_hidden_state

    def without(self, paths):
        def chosen(module, path):
            return isinstance(module, torch.nn.Linear) and path not in paths

        quantize_(
            model := copy.deepcopy(self.model), Int8DynamicActivationInt8WeightConfig(), chosen
        )
        return model

    def names(self, layer):
        return layer.modules

    def trials(self, only):
        base, other = (self.model, self.quantized)[:: 1 if only else -1]
        for path, own in list(base.named_modules()):
            if isinstance(own, torch.nn.Linear):
                base.set_submodule(path, other.get_submodule(path))
                yield [path], base
                base.set_submodule(path, own)


def sweep(job, only):
    with torch.no_grad():
        expected = [job.run(job.model, batch) for batch in job.seen]
    scores = [
        (sqnr(partial(job.run, trial), job.seen, expected), names)
        for names, trial in job.trials(only)
    ]
    return [names for _, names in sorted(scores, reverse=not only)]


def ours(job):
    return [job.names(x) for x in sensitivity(job.reference, job.quantized, job.seen).ranked]


JOBS = {
    "MobileNetV3": partial(Pt2e, "mobilenetv3_small_100.lamb_in1k"),
    "EfficientNet-B0": partial(Pt2e, "efficientnet_b0.ra_in1k"),
    "DistilBERT": partial(Torchao, "distilbert/distilbert-base-uncased"),
}
METHODS = {
    "sensitivity": ours,
    "only": partial(sweep, only=True),
    "all but": partial(sweep, only=False),
}


def main(*patterns):
    print(f"{'':<30}{'seconds':>9}" + "".join(f"{f'top {n}, dB':>12}" for n in TOPS))
    for name, make in JOBS.items():
        if patterns and not any(pattern in name for pattern in patterns):
            continue
        random.seed(0)
        job = make()
        with torch.no_grad():
            expected = [job.run(job.model, batch) for batch in job.unseen]
        before = sqnr(partial(job.run, job.quantized), job.unseen, expected)
        print(f"{name}, {before:.1f} dB")
        for method, rank in METHODS.items():
            start = time.perf_counter()
            ranked = rank(job)
            seconds = time.perf_counter() - start
            models = (job.without({n for names in ranked[:top] for n in names}) for top in TOPS)
            gains = (sqnr(partial(job.run, m), job.unseen, expected) - before for m in models)
            cells = "".join(f"{gain:>+12.1f}" for gain in gains)
            print(f"  {method:<28}{seconds:>9.1f}{cells}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
