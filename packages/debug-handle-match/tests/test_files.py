"""Inputs as people save them."""

from collections import UserDict

import numpy as np
import pytest
import safetensors.torch
import torch
from debug_handle_match import InputError, compare
from torch.export import export


class Two(torch.nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.slope = slope

    def forward(self, x, mask):
        return torch.nn.functional.leaky_relu(x, self.slope) * mask


X, MASK = np.array([[-1, 2, 3], [4, 5, -6]], np.float32), np.array([1, 0, 1])
NAMED = {"mask": torch.tensor(MASK), "x": torch.tensor(X)}
SAVERS = {
    "npz by name": lambda file: np.savez(file, mask=MASK, x=X),
    "npz in order": lambda file: np.savez_compressed(
        file, np.asfortranarray(X).astype(">f4"), MASK
    ),
    "safetensors": lambda file: file.write(safetensors.torch.save(NAMED)),
    "a dict": lambda file: torch.save(NAMED, file),
    "a list": lambda file: torch.save([NAMED["x"], NAMED["mask"]], file),
}


def error_with(given, by_keyword=False):
    ones = torch.ones(2, 3), torch.ones(3).long()
    call = ((), dict(zip(["x", "mask"], ones, strict=True))) if by_keyword else (ones,)
    return compare(export(Two(0.0), *call), given, export(Two(0.5), *call), "eager").output_error


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("form", SAVERS)
def test_each_form_gives_the_same_result(tmp_path, form, by_keyword):
    with (tmp_path / "inputs").open("wb") as file:
        SAVERS[form](file)
    want = (9.25 / 25) ** 0.5
    assert error_with(tmp_path / "inputs", by_keyword) == pytest.approx(want)


def test_arrays_and_mappings_need_no_file(tmp_path, chain):
    assert error_with((X, MASK)) == error_with(UserDict(NAMED)) > 0
    np.save(tmp_path / "x.npy", np.ones((4, 8), np.float32))
    assert len(compare(chain, str(tmp_path / "x.npy"), backend="eager").rows) == 5


@pytest.mark.parametrize(
    ("save", "text"),
    [
        (lambda file: np.savez(file, x=X.astype(float), mask=MASK), "x is torch.float64"),
        (lambda file: np.savez(file, x=X, masks=MASK), r"arguments are \['x', 'mask'\]"),
        (lambda file: np.save(file, np.array([{}])), "pickle"),
        (lambda file: np.save(file, np.array(["text"])), "can't convert"),
        (lambda file: file.write(safetensors.torch.save(NAMED)[:-5]), "can't be read"),
        (lambda file: file.write(b"1, 2, 3"), "of another format"),
        (lambda file: torch.export.save(export(Two(0.0), (), NAMED), file), "is a program"),
    ],
)
def test_a_bad_file_is_named(tmp_path, save, text):
    with (tmp_path / "inputs").open("wb") as file:
        save(file)
    with pytest.raises(InputError, match=text):
        error_with(tmp_path / "inputs")


@pytest.mark.thorough
def test_a_decoder_with_a_tokenizers_output(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(64, (1, 5))
    encoding = transformers.BatchEncoding({"input_ids": ids, "attention_mask": ids >= 0})
    torch.save(encoding, file := tmp_path / "inputs.pt")
    with pytest.raises(InputError, match="use_cache=False"):
        compare(model, encoding, backend="eager")
    assert not compare(model, file, backend="eager", kwargs={"use_cache": False}).culprits
