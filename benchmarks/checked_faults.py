"""Is a fault traced to the right place? Runs on a GPU if there is one.

python benchmarks/checked_faults.py [llama | distilgpt2]        needs transformers

llama: NaNs planted one at a time in 20 seeded modules, in forward or backward of a training step.
distilgpt2: a request with a bad token id, between two good ones. The CPU gets the pretrained model.
"""

import random
import sys

import torch
import transformers
from inductor_device_assert import DeviceAssertionError, deferred

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Each leaves `y` as it is while `gate` is 1, and makes a NaN when it is 0.
PLANTS = [
    (lambda y, gate: y + torch.log(2 * gate - 1), "forward"),
    (lambda y, gate: y * gate / gate, "forward"),
    (lambda y, gate: y + 1e-9 * torch.asin(torch.tanh(y) / 2 + 9 * (1 - gate)), "forward"),
    (lambda y, gate: y + 0 * torch.sqrt((y * y + 1) * gate), "backward"),
    (
        lambda y, gate: torch.where(gate < 2, y, torch.sqrt(y * y + 1 - 1e9 * (1 - gate))),
        "backward",
    ),
]


def failure(step):
    try:
        with deferred():
            step()
    except DeviceAssertionError as error:
        return error
    return None


def llama():
    sizes = (2048, 5632, 16, (8, 1024)) if DEVICE == "cuda" else (64, 128, 4, (2, 32))
    config = transformers.LlamaConfig(
        hidden_size=sizes[0],
        intermediate_size=sizes[1],
        num_hidden_layers=4,
        num_attention_heads=sizes[2],
        use_cache=False,
    )
    with torch.device(DEVICE):
        model = transformers.LlamaForCausalLM(config).bfloat16()
        ids = torch.randint(config.vocab_size, sizes[3])
    rng, places = random.Random(0), []
    leaves = [
        (n, m)
        for n, m in model.named_modules()
        if type(m).__name__.endswith(("Linear", "Norm", "MLP"))
    ]
    for name, module in rng.sample(leaves, 20):
        plant, phase = rng.choice(PLANTS)
        module.register_buffer("gate", torch.ones((), dtype=torch.bfloat16, device=DEVICE))
        module.register_forward_hook(lambda module, _, y, plant=plant: plant(y, module.gate))
        places.append((name, module, plant.__code__.co_firstlineno, phase))
    compiled = torch.compile(model, backend="inductor_checked", fullgraph=True)

    def step():
        model.zero_grad()
        compiled(ids, labels=ids).loss.backward()

    right = 0
    for name, module, line, phase in places:
        false_alarm = failure(step)
        module.gate.zero_()
        error = failure(step)
        module.gate.fill_(1)
        found = error and (error.module, error.lineno, "backward" in str(error))
        right += not false_alarm and found == (name, line, phase == "backward")
        print(
            f"{name}:{line} {phase:<9} -> {error and error.module}:{error and error.lineno} {error}"
        )
    print(f"{right} of {len(places)} traced to the right module, line and pass, on {DEVICE}")


@torch.no_grad()
def distilgpt2():
    if DEVICE == "cuda":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)).cuda()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    compiled = torch.compile(model.eval(), backend="inductor_checked")
    good, bad = torch.tensor(
        [[[464, 3139, 286, 4881, 318]], [[464, 3139, 60000, 4881, 318]]], device=DEVICE
    )
    first = compiled(good).logits
    error = failure(lambda: compiled(bad))
    print(f"{error}\n{error.__notes__[0]}")
    print(f"The next request gives the same logits: {torch.equal(compiled(good).logits, first)}")
    print(f"They differ from eager's by {(first - model(good).logits).abs().max():.1e}")


if __name__ == "__main__":
    for run in (llama, distilgpt2):
        if run.__name__ in sys.argv[1:] or not sys.argv[1:]:
            run()
