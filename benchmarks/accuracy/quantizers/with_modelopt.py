import copy
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.accuracy.quantizers import calibration, load, run


@torch.no_grad()
def quantize(source, out, recipe, fp8=()):
    """The modules that match a glob in `fp8` are FP8, whatever the recipe."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    config = copy.deepcopy(getattr(mtq, recipe))
    e4m3 = {"num_bits": (4, 3), "axis": None}
    config["quant_cfg"] += [
        {"quantizer_name": f"{glob}.{part}_quantizer", "cfg": e4m3}
        for glob in fp8
        for part in ("weight", "input")
    ]
    model, rows = load(source), calibration(source)
    mtq.quantize(model, config, lambda model: [model(torch.tensor([row])) for row in rows])
    export_hf_checkpoint(model, export_dir=out)
    saved = {name: t for path in Path(out).glob("*.safetensors") for name, t in load_file(path).items()}

    def dequantize(name):
        codes, scale = saved[f"{name}.weight"], saved[f"{name}.weight_scale"]
        if codes.dtype == torch.float8_e4m3fn:
            return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
        packed = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
        return packed.dequantize(
            scale=scale, double_scale=saved[f"{name}.weight_scale_2"], block_sizes={-1: 16}
        )

    names = [name.removesuffix(".weight_scale") for name in saved if name.endswith(".weight_scale")]
    return {name: dequantize(name) for name in names}


if __name__ == "__main__":
    run(quantize)
