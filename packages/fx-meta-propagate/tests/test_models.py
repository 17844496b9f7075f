"""Real architectures, built from their configurations."""

import pytest
import torch
from functorch.compile import make_boxed_func
from fx_meta_propagate import audit, origin
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.export import Dim, export
from torch.fx.passes.regional_inductor import _create_inductor_marked_regions
from torch.fx.traceback import annotate

transformers = pytest.importorskip("transformers")

REGION = {"compile_with_inductor": 0}
SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 50}
CONFIGS = {
    "llama": {**SMALL, "num_hidden_layers": 1, "num_key_value_heads": 1, "use_cache": False},
    "bert": {**SMALL, "num_hidden_layers": 1},
    "gpt_neox": {**SMALL, "num_hidden_layers": 1, "use_cache": False},
    "resnet": {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]},
}


class Annotated(nn.Module):
    def __init__(self, name):
        super().__init__()
        config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
        self.net = transformers.AutoModel.from_config(config).eval()

    def forward(self, x):
        with annotate(REGION):
            return self.net(x).last_hidden_state


@pytest.mark.parametrize("name", CONFIGS)
def test_every_node_has_an_origin(name, operations):
    x = torch.randn(2, 3, 16, 16) if name == "resnet" else torch.randint(50, (2, 6))
    dynamic = {0: Dim.DYNAMIC} if name == "resnet" else {1: Dim("tokens", min=2, max=30)}
    program = export(Annotated(name), (x,), dynamic_shapes=(dynamic,))
    for result in (program, program.run_decompositions()):
        assert not audit(result)
        for place in map(origin, operations(result)):
            assert place.annotation == REGION
            assert place.module.startswith("net")
            assert "transformers" in place.filename


def test_annotated_llama_has_one_backward_region():
    backward = []

    def compiler(gm, inputs):
        return make_boxed_func(gm.forward)

    def backward_compiler(gm, inputs):
        backward.append(gm)
        return compiler(gm, inputs)

    backend = aot_autograd(fw_compiler=compiler, bw_compiler=backward_compiler)
    torch.compile(Annotated("llama"), backend=backend)(torch.randint(50, (2, 6))).sum().backward()
    assert not audit(*backward)
    regions = _create_inductor_marked_regions(*backward).graph.find_nodes(op="call_module")
    assert len(regions) == 1
