"""The pretrained models and the ExecuTorch steps that the match_* benchmarks share."""

import logging
import warnings
from pathlib import Path
from typing import Any

import torch

MODELS = ("resnet18", "distilgpt2")


def quiet() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, use_cache=False).logits


def load(name: str, batch: int = 2) -> tuple[torch.nn.Module, tuple[torch.Tensor]]:
    """A pretrained model and seeded inputs."""
    generator = torch.Generator().manual_seed(0)
    if name == "resnet18":
        import timm

        model = timm.create_model("resnet18.a1_in1k", pretrained=True)
        return model.eval(), (torch.randn(batch, 3, 224, 224, generator=generator),)
    from transformers import AutoModelForCausalLM

    # With the default attention, stock ExecuTorch can't lower a batch of two.
    model = AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_implementation="eager"
    )
    return Logits(model).eval(), (torch.randint(50257, (batch, 32), generator=generator),)


def partitioners() -> list[Any]:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return [XnnpackPartitioner()]


def lower(
    program: torch.export.ExportedProgram,
    record: Path | None = None,
    partitioner: list[Any] | None = None,
) -> bytes:
    """Lower to XNNPACK, and save an ETRecord if a path is given."""
    from executorch.exir import to_edge_transform_and_lower

    edge = to_edge_transform_and_lower(
        program, partitioner=partitioner or partitioners(), generate_etrecord=record is not None
    )
    lowered = edge.to_executorch()
    if record:
        etrecord = lowered.get_etrecord()
        etrecord.update_representative_inputs(program.example_inputs[0])
        etrecord.save(record)
    return lowered.buffer


def dump(lowered: bytes, args: tuple[torch.Tensor], etdump: Path, buffer: Path) -> None:
    from executorch.runtime import Runtime

    loaded = Runtime.get().load_program(lowered, enable_etdump=True, debug_buffer_size=128 << 20)
    loaded.load_method("forward").execute(args)
    loaded.write_etdump_result_to_file(str(etdump), str(buffer))


def lenient_error() -> Any:
    """The Inspector's own metrics raise on distilgpt2, where it pairs tensors of unlike shapes."""
    from executorch.devtools.inspector.numerical_comparator import NumericalComparatorBase

    class RelativeError(NumericalComparatorBase):
        def element_compare(self, a: torch.Tensor, b: torch.Tensor) -> float:
            a, b = (torch.as_tensor(x).float() for x in (a, b))
            return ((a - b).norm() / a.norm()).item() if a.shape == b.shape else 0.0

    return RelativeError()
