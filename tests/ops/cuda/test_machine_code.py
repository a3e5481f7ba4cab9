"""What the compiler makes of the kernels for sm_90."""

import pytest

from candelabra.ops.cuda import batch_matmul
from candelabra.ops.cuda.compiler import Variant, compile_variant
from candelabra.ops.cuda.driver import AbsentGpu
from candelabra.ops.cuda.forms import Form
from candelabra.ops.cuda.packing import Packed
from testkit import kernel_survey, sass


@pytest.mark.parametrize(("tokens", "most"), [(batch_matmul.SMALL_TILE, 10), (batch_matmul.FULL_TILE, 4)])
def test_the_35bs_experts_keep_to_their_budget_of_instructions(tokens, most):
    experts = Packed(
        Form("int4", group=128, block=128), rows=1024, codes=kernel_survey.blank(256, 1024, 2048 // 8)
    )
    shape = batch_matmul.BatchShape.of(AbsentGpu(90), experts, tokens)
    defines = {"BF16": True, "FORM": experts.form.name, **shape.defines}
    binary = compile_variant(Variant("batch_matmul.cu", tuple(defines.items())), 90)
    loop = sass.mma_loop(sass.disassemble(binary.cubin, "batch_matmul"))
    assert sass.count_mmas(loop) == 2 * tokens  # for 2 tiles of 128 columns
    assert len(loop) <= most * sass.count_mmas(loop)
    assert not binary.usage()["batch_matmul"].spilled


@pytest.mark.parametrize(
    ("form", "most"),
    [("InBlocks<AffineInt4<32>>", 130), ("InBlocks<Int6<16>>", 155), ("InBlocks<Levels<32>>", 165)],
)
def test_ggufs_forms_keep_to_their_budget_for_a_chunk_in_decode(form, most):
    defines = {"BF16": True, "FORM": form, "UP_FORM": "Absent", "RIDER_FORM": "Absent", "TOKENS": 8}
    binary = compile_variant(Variant("decode_matmul.cu", tuple(defines.items())), 90)
    loop = sass.mma_loop(sass.disassemble(binary.cubin, "decode_matmul"))
    chunks = sum(each.name == "LDG" and ".128" in each.text for each in loop)  # a load of codes for each
    assert len(loop) <= most * chunks
    assert not binary.usage()["decode_matmul"].spilled


@pytest.mark.parametrize(
    ("before", "early"), [("", []), ("x[1] = 0;", ["STG"]), ("if (n) return;", ["EXIT"])]
)
def test_machine_code_that_does_not_wait_first_is_found(tmp_path, before, early):
    wait = 'asm volatile("griddepcontrol.wait;" ::: "memory");'
    source = tmp_path / "step.cu"
    source.write_text(f'extern "C" __global__ void step(float* x, int n) {{ {before} {wait} x[0] += 1; }}')
    found = sass.early_accesses(sass.disassemble(compile_variant(Variant(str(source)), 90).cubin, "step"))
    assert len(found) == len(early)
    assert all(name in text for name, text in zip(early, found, strict=True))
