import transformers

from benchmarks.accuracy.quantizers import PLAIN, calibration, load, run


def quantize(source, out, **settings):
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model, rows = load(source), calibration(source)
    oneshot(
        model=model,
        processor=transformers.AutoTokenizer.from_pretrained(source),
        recipe=QuantizationModifier(targets="Linear", ignore=[f"re:.*{name}" for name in PLAIN], **settings),
        dataset=Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}),
        num_calibration_samples=len(rows),
    )
    weights = {
        name: fake_quantize(
            module.weight,
            module.weight_scale,
            getattr(module, "weight_zero_point", None),
            module.quantization_scheme.weights,
            global_scale=getattr(module, "weight_global_scale", None),
        )
        for name, module in model.named_modules()
        if hasattr(module, "weight_scale")
    }
    model.save_pretrained(out, save_compressed=True)
    return weights


if __name__ == "__main__":
    run(quantize)
