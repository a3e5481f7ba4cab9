import os

from benchmarks.accuracy.quantizers import calibration, run

os.environ |= {"GPTQMODEL_CPU_WORKERS": "2", "TORCHDYNAMO_DISABLE": "1"}


def quantize(source, out, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
    from gptqmodel.models.base import BaseQModel
    from gptqmodel.models.definitions.qwen3_5_moe import Qwen3_5_MoeQModel

    # Text alone calibrates it; its image processor would need torchvision.
    Qwen3_5_MoeQModel.require_load_processor = False
    Qwen3_5_MoeQModel.prepare_dataset = BaseQModel.prepare_dataset
    model = GPTQModel.load(source, QuantizeConfig(device="cpu", offload_to_disk=False, **settings))
    rows = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in calibration(source)]
    model.quantize(rows, batch_size=1)
    model.save(out)
    modules = GPTQModel.load(out, device="cpu", backend=BACKEND.TORCH).model.named_modules()
    return {name: module.dequantize_weight().T for name, module in modules if hasattr(module, "qweight")}


if __name__ == "__main__":
    run(quantize)
