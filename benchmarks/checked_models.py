"""Models for the benchmarks of `checked()`. Each maker returns a model and a function of its loss.

`size` is "gpu" or "cpu" for timings there, or "tiny" for a model that compiles quickly.
"""

from itertools import pairwise

import timm
import torch
import torch.nn.functional as F
import transformers
from torch import nn

WIDTH = {"tiny": 32, "cpu": 256, "gpu": 1024}


def text(kind, auto, size, layers, tokens, **config):
    width, vocabulary = WIDTH[size], {"tiny": 99, "cpu": 4000, "gpu": 32000}[size]
    config = transformers.AutoConfig.for_model(
        kind,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers if size == "gpu" else 2,
        num_attention_heads=max(width // 64, 2),
        vocab_size=vocabulary,
        use_cache=False,
        pad_token_id=0,
        **config,
    )
    ids = torch.randint(3, vocabulary, {"tiny": (2, 8), "cpu": (4, 128), "gpu": tokens}[size])
    return auto.from_config(config), lambda model: model(input_ids=ids, labels=ids).loss


def decoder(kind, size, layers=4, **config):
    auto = transformers.AutoModelForCausalLM
    return text(kind, auto, size, layers, (8, 1024), num_key_value_heads=2, **config)


def encoder(kind, size):
    return text(kind, transformers.AutoModelForMaskedLM, size, 4, (32, 512))


def vision(name, size, batch=256, **config):
    model = timm.create_model(name, num_classes=100, **config)
    batch, side = {"tiny": (4, 32), "cpu": (8, 96), "gpu": (batch, 224)}[size]
    images, labels = torch.randn(batch, 3, side, side), torch.randint(100, (batch,))
    return model, lambda model: F.cross_entropy(model(images), labels)


def resnet(size):
    return vision("test_resnet" if size == "tiny" else "resnet26", size)


def vit(size):
    name = {"tiny": "test_vit", "cpu": "vit_small_patch16_224", "gpu": "vit_base_patch16_224"}[size]
    side = {"tiny": 32, "cpu": 96, "gpu": 224}[size]
    return vision(name, size, 128, depth=6 if size == "gpu" else 2, img_size=side)


class Recommender(nn.Module):
    def __init__(self, tables, rows, width):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, 64) for _ in range(tables))
        sizes = pairwise([64 * tables, width, width, width])
        layers = (nn.Sequential(nn.Linear(*pair), nn.ReLU()) for pair in sizes)
        self.top = nn.Sequential(*layers, nn.Linear(width, 1))

    def forward(self, ids):
        return self.top(torch.cat([table(ids[:, n]) for n, table in enumerate(self.tables)], 1))


def recommender(size):
    sizes = {"tiny": (2, 50, 8), "cpu": (8, 5000, 2048), "gpu": (16, 100_000, 65536)}
    tables, rows, batch = sizes[size]
    ids, clicks = torch.randint(rows, (batch, tables)), torch.rand(batch, 1).round()
    model = Recommender(tables, rows, 2 * WIDTH[size])
    return model, lambda model: F.binary_cross_entropy_with_logits(model(ids), clicks)
