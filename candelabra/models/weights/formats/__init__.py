"""Readers from each checkpoint format into `Stored`. The tensors decide a matrix's format, not the config."""

from typing import Any

import msgspec
import torch

from candelabra.errors import CandelabraError
from candelabra.models.weights.formats import awq, compressed, fp4, fp8, gptq
from candelabra.models.weights.formats.entries import TABLES, check_entries
from candelabra.models.weights.formats.module import FLOATS, Module
from candelabra.models.weights.stored import Stored
from candelabra.ops.weight import Weight

CODES = ("qweight", "weight_packed", "weight")  # every matrix has one of these


class Layout(msgspec.Struct):
    """The entries of a quantization config that the readers look into."""

    dynamic: dict[str, dict[str, Any]] | None = None
    extra_config: dict[str, dict[str, Any]] | None = None
    packing_format: str | None = None
    backend: str | None = None


def check(config: dict[str, Any]) -> None:
    """Refuse what the tensors cannot show: other layouts and meanings under the same names and shapes."""
    method = config.get("quant_method")
    if config and method not in TABLES:
        raise CandelabraError(f"the quantization format `{method}` is not one of {', '.join(TABLES)}")
    try:
        msgspec.convert(config, Layout)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise CandelabraError(f"the quantization config holds a bad value: {error}") from None
    if method:
        check_entries(config, TABLES[method])
    if method == "gptq":
        gptq.check(config)
    if method == "awq":
        awq.check(config)


def read(module: Module, config: dict[str, Any]) -> Stored:
    if module.has("qweight"):
        _require_config(module, config)
        along_outputs = module.shape("qweight")[:1] == (module.columns,)
        return awq.read(module, config) if along_outputs else gptq.read(module, config)
    codes = "weight_packed" if module.has("weight_packed") else "weight"
    dtype = module.dtype(codes)
    if dtype in FLOATS:
        return Stored(Weight("plain", module.codes(codes, module.rows, module.columns)), fetch=module.fetch)
    if dtype in (torch.int32, torch.int8):
        return compressed.read(module, codes)
    if dtype == torch.uint8:
        _require_config(module, config)
        return fp4.read(module, codes)
    if dtype == torch.float8_e4m3fn:
        return fp8.read(module, codes, config)
    raise CandelabraError(f"{module.name}.{codes} holds {dtype}, a weight format that is not supported")


def _require_config(module: Module, config: dict[str, Any]) -> None:
    """Several formats share these tensors' names and types."""
    if not config:
        raise CandelabraError(f"{module.name} is quantized, but config.json has no `quantization_config`")
