"""MobileNetV3 is ruined by int8. Find the fewest layers to leave in float, and quantize again.

Needs debug-handle-match[executorch], timm and scikit-learn, and downloads the model.
"""

import random

import timm
import torch
import torch.nn.functional as F
from debug_handle_match import sensitivity
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from sklearn.datasets import load_sample_images
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def photos(count):
    """Crops of two sample photos, in batches. Use your own data here."""
    images = [torch.tensor(x).permute(2, 0, 1)[None] / 255 for x in load_sample_images().images]
    crops = []
    for _ in range(count):
        side = random.randint(128, 400)
        y, x = random.randint(0, 427 - side), random.randint(0, 640 - side)
        crop = random.choice(images)[..., y : y + side, x : x + side]
        crops.append(F.interpolate(crop, 128, mode="bilinear", antialias=True))
    return ((torch.cat(crops) - 0.45) / 0.225).contiguous().split(8)


def quantize(program, batches, quantizes_node=lambda node: True):
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config).set_filter_function(quantizes_node)
    prepared = prepare_pt2e(program.module(), quantizer)
    for batch in batches:
        prepared(batch)
    return convert_pt2e(prepared)


def agreement(model, quantized, batches):
    """How often the two pick the same class."""
    return torch.cat([model(x).argmax(1) == quantized(x).argmax(1) for x in batches]).float().mean()


if __name__ == "__main__":
    random.seed(0)
    torch.set_grad_enabled(False)
    model = timm.create_model("mobilenetv3_small_100.lamb_in1k", pretrained=True).eval()
    calibration, unseen = photos(32), photos(128)
    program = torch.export.export(model, (calibration[0],))
    quantized = quantize(program, calibration)

    plan = sensitivity(program, quantized, calibration)
    print(plan)
    in_float = plan.reach(22)
    mended = quantize(program, calibration, in_float.quantizes_node)

    print(f"\n{len(in_float.layers)} of {len(plan.ranked)} layers stay in float.")
    before, after = (agreement(model, candidate, unseen) for candidate in (quantized, mended))
    print(f"On unseen images, top-1 agreement goes from {before:.0%} to {after:.0%}.")
