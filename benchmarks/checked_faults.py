"""Does `checked()` trace a fault to the right place? Runs on a GPU if there is one.

python benchmarks/checked_faults.py [faults | healthy] [part of a name ...]

It needs transformers and timm.

faults: 20 seeded faults in each of five compiled models, one at a time, in whole training steps.
healthy: 20 models train for three steps, in eager and in bfloat16 autocast by turns.
"""

import random
import sys
from functools import partial

import checked_models as models
import torch
import torch.nn.functional as F
from inductor_device_assert import checked
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


# Each leaves `y` much as it is while `on` is 0, and goes wrong on its last line but one if it is 1.
def overflow(y, on):
    large = (y.abs() + 200 * on).exp()
    return y + large.sin() / 99


def zero_by_zero(y, on):
    mean = y * (1 - on) / (1 - on)
    return mean * 1


def masked_row(y, on):
    weights = y.masked_fill(on > 0, -torch.inf).softmax(-1)
    return y + weights / 99


def only_in_backward(y, on):
    root = ((y * y + 1) * (1 - on)).sqrt()
    return y + root / 99


def hidden_by_where(y, on):
    root = (y * y + 1 - 1e9 * on).sqrt()
    return torch.where(on < 2, y, root)


def after_dropout(y, on):
    log = (F.dropout(torch.ones_like(y), 0.1) * on + 1 - on).log()
    return y + log.sin() / 99


def bad_input(y, on, given):
    shifted = y + given
    return shifted * 1


FAULTS = [overflow, zero_by_zero, masked_row, only_in_backward, hidden_by_where, after_dropout]
FAULTS.append(bad_input)


class Planted(nn.Module):
    def __init__(self, inner, faults):
        super().__init__()
        self.inner, self.faults, self.weight = inner, faults, None
        self.register_buffer("on", torch.zeros(len(faults)))
        self.register_buffer("given", torch.zeros(len(faults)))

    def forward(self, x):
        y = self.inner(x)
        for n, fault in enumerate(self.faults):
            y = fault(y, self.on[n], *([self.given[n]] if fault is bad_input else []))
        return y


def step(model, loss_of, optimizer):
    optimizer.zero_grad()
    loss_of(model).backward()
    optimizer.step()


def faults(name, make):
    draw, plan, errors, right = random.Random(name), {}, [], 0
    with torch.device(DEVICE):
        model, loss_of = make("tiny")
        kinds = (nn.Linear, nn.Conv2d, nn.LayerNorm)
        paths = [p for p, m in model.named_modules() if type(m) in kinds and "head" not in p]
        for number in range(20):
            plan.setdefault(draw.choice(paths), []).append(FAULTS[number % len(FAULTS)])
        for path, chosen in plan.items():
            model.set_submodule(path, Planted(model.get_submodule(path), chosen))
    train = partial(
        step, torch.compile(model.train()), loss_of, torch.optim.AdamW(model.parameters())
    )
    with checked(model, on_failure=errors.append):
        for path, chosen in plan.items():
            planted = model.get_submodule(path)
            for n, fault in enumerate(chosen):
                planted.on[n], planted.given[n] = 1, torch.nan
                train()
                planted.on[n] = planted.given[n] = 0
                train()
                want = path, fault.__code__.co_firstlineno + 1
                right += (is_right := [(e.module, e.lineno) for e in errors] == [want])
                if not is_right:
                    print("  wrong:", fault.__name__, want, [(e, e.__notes__) for e in errors])
                errors.clear()
    print(f"{name}: {right} of 20 have the right module and line", flush=True)


def healthy(name, make):
    with torch.device(DEVICE):
        model, loss_of = make("tiny")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with checked(model):
        for autocasts in (False, True, False):
            step(
                model.train(), torch.autocast(DEVICE, torch.bfloat16, autocasts)(loss_of), optimizer
            )
        with torch.no_grad():
            loss_of(model.eval())
    print(f"{name}: nothing was raised", flush=True)


FAULTY = {
    "Llama": partial(models.decoder, "llama"),
    "BERT": partial(models.encoder, "bert"),
    "ResNet": models.resnet,
    "ViT": models.vit,
    "recommender": models.recommender,
}
DECODERS = ["gpt2", "qwen3", "mistral", "gemma2", "phi", "gpt_neox", "mixtral", "bloom"]
VISION = ["test_efficientnet", "test_convnext", "test_byobnet", "test_nfnet"]
HEALTHY = FAULTY | {kind: partial(models.decoder, kind) for kind in DECODERS}
HEALTHY |= {kind: partial(models.encoder, kind) for kind in ["roberta", "albert", "electra"]}
HEALTHY |= {name: partial(models.vision, name) for name in VISION}


def main(part=None, *patterns):
    for run, makers in [(faults, FAULTY), (healthy, HEALTHY)]:
        for name, make in makers.items() if part in (None, run.__name__) else ():
            if not patterns or any(pattern in name for pattern in patterns):
                torch.manual_seed(0)
                torch._dynamo.reset()
                run(name, make)


if __name__ == "__main__":
    main(*sys.argv[1:])
