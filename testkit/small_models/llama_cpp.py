"""llama.cpp's own converter and tools. LLAMA_CPP names a checkout with its programs in build/bin."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

CHECKOUT = Path(os.environ.get("LLAMA_CPP", ""))
needs_llama_cpp = pytest.mark.skipif(
    not os.environ.get("LLAMA_CPP"), reason="LLAMA_CPP does not name a built checkout of llama.cpp"
)
# The converter knows a tokenizer by a hash of its output, and so knows none of the small models'.
# Each argument is one command line, as importing the converter takes longer than a small model's conversion.
CONVERT = """
import shlex, sys
import convert_hf_to_gguf
from conversion.base import TextModel

by_hash = TextModel.get_vocab_base_pre

def by_hash_or_family(model, tokenizer):
    try:
        return by_hash(model, tokenizer)
    except NotImplementedError:
        return "qwen35" if "QWEN35" in model.model_arch.name else "gpt-2"

TextModel.get_vocab_base_pre = by_hash_or_family
for line in sys.argv[1:]:
    sys.argv[1:] = shlex.split(line)
    convert_hf_to_gguf.main()
"""


def convert(folder, path, *flags, outtype="bf16"):
    """Flags are --mmproj, --mtp, --no-mtp (which a Qwen3.5 without an MTP head needs) and --vocab-only."""
    convert_all([(folder, path, "--outtype", outtype, *flags)])
    return path


def convert_all(jobs):
    """Each job is a folder, a file, and flags. --mtp and --no-mtp hold for the family's later jobs too."""
    lines = [shlex.join(map(str, [folder, "--outfile", *rest])) for folder, *rest in jobs]
    _run(sys.executable, "-B", "-c", CONVERT, *lines, cwd=CHECKOUT)


def quantize(source, path, quant, *flags):
    _run(CHECKOUT / "build/bin/llama-quantize", *flags, source, path, quant, 1)
    return path


def even_importance(path, shapes):
    """The statistics without which the quantizer refuses the smallest types. Here all inputs count alike."""
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, (*stack, _, columns) in shapes.items():
        writer.add_tensor(f"{name}.in_sum2", np.ones((*stack, columns), np.float32))
        writer.add_tensor(f"{name}.counts", np.ones((*stack, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def split(source, stem, tensors):
    """Into files of so many tensors, whose names begin with `stem`. Returns them in their order."""
    _run(CHECKOUT / "build/bin/llama-gguf-split", "--split-max-tensors", tensors, source, stem)
    return sorted(stem.parent.glob(f"{stem.name}-0*.gguf"))


def _run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]
