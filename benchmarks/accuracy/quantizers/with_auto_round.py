import torch
import transformers

from benchmarks.accuracy.quantizers import run


def quantize(source, out, format, **settings):
    from auto_round import AutoRound

    transformers.AutoProcessor.from_pretrained = transformers.AutoTokenizer.from_pretrained  # no torchvision
    rounder = AutoRound(
        source,
        iters=0,
        disable_opt_rtn=True,
        disable_model_free=True,
        low_cpu_mem_usage=False,
        device_map="cpu",
        enable_torch_compile=False,
        **settings,
    )
    model, _ = rounder.quantize()  # it holds the rounded weights until they are packed
    linears = [(name, m) for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)]
    weights = {name.removesuffix(".orig_layer"): module.weight.clone() for name, module in linears}
    rounder.save_quantized(out, format=format)
    return weights


if __name__ == "__main__":
    run(quantize)
