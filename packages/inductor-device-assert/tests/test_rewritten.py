"""pytest rewrites the asserts in this module, and their errors are still its own."""

import pytest
import torch


def simple(x):
    y = x * 2
    assert (y > 0).all(), "not positive"
    return y


def either(x):
    assert x.min() > 0 or x.max() < 0
    return x * 2


@pytest.mark.parametrize(("program", "whole"), [(simple, True), (either, False)])
def test_the_text_is_pytest_s(program, whole):
    compiled, texts = torch.compile(program, fullgraph=whole), []
    assert compiled(torch.ones(2)).tolist() == [2, 2]
    for function in (program, compiled):
        with pytest.raises(AssertionError) as raised:
            function(torch.tensor([1.0, -1.0]))
        texts.append([line for line in str(raised.value).splitlines() if "0x" not in line])
    assert texts[0] == texts[1]
    assert any(line.startswith("assert") for line in texts[1])
