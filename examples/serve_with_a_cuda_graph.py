"""A decode loop with a KV cache and its own CUDA graph, which drops the request that goes bad.

The host launches several steps before it looks. After a failure the rest of them change nothing,
so the server drops the request at `error.index` and goes on from the position on the device.
With no GPU, the same loop runs without the CUDA graph.
"""

import torch
import torch.nn.functional as F
from inductor_device_assert import DeviceAssertionError, check, deferred
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, WIDTH, SLOTS, LENGTH, RUN_AHEAD = 100, 32, 3, 12, 4


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("keys", torch.zeros(SLOTS, LENGTH, WIDTH))
        self.register_buffer("values", torch.zeros(SLOTS, LENGTH, WIDTH))

    def forward(self, x, position):
        q, k, v = self.qkv(F.rms_norm(x, [WIDTH])).chunk(3, -1)
        self.keys.index_copy_(1, position, k)
        self.values.index_copy_(1, position, v)
        so_far = torch.arange(LENGTH, device=x.device) <= position
        return x + self.out(F.scaled_dot_product_attention(q, self.keys, self.values, so_far[None]))


class Server(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.register_buffer("noise", -torch.empty(LENGTH, VOCABULARY).exponential_().log())
        self.register_buffer("position", torch.zeros(1, dtype=torch.long))
        self.register_buffer("tokens", torch.zeros(SLOTS, LENGTH + 1, dtype=torch.long))
        self.register_buffer("prompt_lengths", torch.zeros(SLOTS, 1, dtype=torch.long))
        self.register_buffer("temperatures", torch.ones(SLOTS, 1))
        self.requires_grad_(False).to(DEVICE)
        self.step = torch.compile(self.decode, fullgraph=True)
        self.step()
        if DEVICE == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.step()
            self.step = graph.replay

    def decode(self):
        """Read one token of each slot, and write the next unless the prompt has it."""
        position, following = self.position, self.position + 1
        token = self.tokens.index_select(1, position)
        check(token < VOCABULARY, "token {token} is not in the vocabulary", token=token)
        x = self.embed(token)
        for layer in self.layers:
            x = layer(x, position)
        is_given = following < self.prompt_lengths
        scores = self.head(x[:, 0]) / self.temperatures + self.noise[position]
        check(scores.isfinite() | is_given, "a score is not finite")
        given = self.tokens.index_select(1, following)
        self.tokens.index_copy_(1, following, given.where(is_given, scores.argmax(1, keepdim=True)))
        self.position += 1

    def fill(self, slot, prompt=(), temperature=1.0):
        self.tokens[slot] = torch.tensor([*prompt] + [0] * (LENGTH + 1 - len(prompt)))
        self.prompt_lengths[slot], self.temperatures[slot] = len(prompt), temperature
        for layer in self.layers:
            layer.keys[slot] = layer.values[slot] = 0

    def generate(self, requests):
        """For each request, its tokens or its error."""
        for slot in range(SLOTS):
            self.fill(slot, *(requests[slot] if slot < len(requests) else ()))
        self.position.zero_()
        errors = {}
        while left := LENGTH - self.position.item():
            try:
                with deferred():
                    for _ in range(min(left, RUN_AHEAD)):
                        self.step()
            except DeviceAssertionError as error:
                errors[error.index[0]] = f"{error} (line {error.lineno})"
                self.fill(error.index[0])
        return [errors.get(slot) or self.tokens[slot].tolist() for slot in range(len(requests))]


torch.manual_seed(0)
server = Server()
first, last = ([1, 2, 3], 0.5), ([7], 1.0)
alone = [*server.generate([first]), *server.generate([last])]
for bad in [([4, 5, 5000, 6], 1.0), ([4, 5, 6, 7, 8, 9], 0.0)]:
    answers = server.generate([first, bad, last])
    print(*answers, sep="\n")
    print("the others got what they get alone:", answers[::2] == alone)
