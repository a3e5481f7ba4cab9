"""The reader of GGUF headers, and what is read from the names of files."""

import struct

import gguf
import numpy as np
import pytest

from candelabra.errors import CandelabraError
from candelabra.pretrained.gguf.files import Role, models_among, quant_of, role_of, sidecars_of, splits_of
from candelabra.pretrained.gguf.header import ShortPrefix, read_header
from candelabra.pretrained.gguf.types import TYPES

VALUES = {
    **{f"{kind}{bits}": 100 for kind in ("uint", "int") for bits in (8, 16, 32, 64)},
    "float32": 0.25,
    "float64": 0.1,
    "bool": True,
    "string": "día",
}
ARRAYS = {"words": ["a", "", "世界"], "numbers": [1, -2, 3], "flags": [True, False]}


def write(path, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for kind, value in VALUES.items():
        getattr(writer, f"add_{kind}")(kind, value)
    for name, values in ARRAYS.items():
        writer.add_array(name, values)
    writer.add_tensor("first", np.ones((2, 3, 5), np.float32))
    writer.add_tensor("other", np.ones((3, 288), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.read_bytes()


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "a.gguf")


@pytest.mark.parametrize("alignment", [None, 256])
def test_a_header_is_read_as_the_gguf_package_reads_it(tmp_path, alignment):
    data = write(tmp_path / "a.gguf", alignment)
    header = read_header(data, "a.gguf", len(data))
    assert {key: header.values[key] for key in VALUES | ARRAYS} == VALUES | ARRAYS
    theirs = gguf.GGUFReader(tmp_path / "a.gguf").tensors
    assert [(name, info.dtype, info.shape) for name, info in header.tensors.items()] == [
        ("first", "F32", (2, 3, 5)),
        ("other", "Q4_K", (3, 512)),
    ]
    places = [(header.size + info.data_offsets[0], info.nbytes) for info in header.tensors.values()]
    assert places == [(tensor.data_offset, tensor.n_bytes) for tensor in theirs]


def test_the_types_have_the_ids_and_sizes_of_the_gguf_package():
    theirs = {kind.name: (kind.value, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    assert theirs.keys() - TYPES.keys() == {"Q8_1", "Q8_K"}  # which only activations have
    shared = theirs.keys() & TYPES.keys()
    assert {name: TYPES[name] for name in shared} == {name: theirs[name] for name in shared}


def test_a_short_prefix_says_how_much_more_is_needed(data):
    whole = read_header(data, "a.gguf", len(data))
    for length in range(whole.size - 32):
        with pytest.raises(ShortPrefix) as short:
            read_header(data[:length], "a.gguf", len(data))
        assert length < short.value.needed <= whole.size
    assert read_header(data[: whole.size], "a.gguf", len(data)).tensors == whole.tensors


def test_a_file_that_is_cut_anywhere_is_refused(data):
    for length in range(len(data)):
        with pytest.raises(CandelabraError, match=r"a\.gguf is truncated"):
            read_header(data[:length], "a.gguf", length)


# What follows a landmark, at some distance, is overwritten.
@pytest.mark.parametrize(
    ("landmark", "distance", "code", "value", "message"),
    [
        (b"", 0, "4s", b"tjgg", "GGML format that came before"),
        (b"", 0, "9s", b"<!DOCTYPE", "is not a GGUF file: it begins with b'<!DOCTYPE"),
        (b"", 0, "23s", b"version https://git-lfs", "Git LFS pointer"),
        (b"GGUF", 0, "I", 1, "GGUF version 1;"),
        (b"GGUF", 0, "I", 4, "GGUF version 4;"),
        (b"GGUF", 4, "Q", 2**60, "counts 1,152,921,504,606,846,976 tensors"),
        (b"GGUF", 12, "Q", 2**40, "keys"),
        (b"string", 0, "I", 13, "`string` holds values of the unknown type 13"),
        (b"words", 8, "Q", 2**33, "values in `words`"),
        (b"words", 16, "Q", 2**64 - 1, "cut short"),
        (b"numbers", 8, "Q", 2**20, "cut short"),
        (b"flags", -5, "5s", b"words", "names words twice"),
        (b"other", -5, "5s", b"first", "names first twice"),
        (b"other", 0, "I", 5, "other has 5 dimensions"),
        (b"other", 4, "Q", 500, r"shape \[3, 500\], which Q4_K cannot have"),
        (b"other", 12, "Q", 2**62, "it has 1,"),
        (b"other", 20, "I", 137, "other has the ggml type 137, which is not supported"),
        (b"other", 20, "I", 31, r"type 31 \(Q4_0_4_4\)"),
        (b"other", 24, "Q", 130, "does not begin at a multiple of 32"),
        (b"other", 24, "Q", 96, "first and other overlap"),
    ],
)
def test_a_bad_header_is_refused_by_its_fault(data, landmark, distance, code, value, message):
    changed = bytearray(data)
    struct.pack_into(f"<{code}", changed, data.index(landmark) + len(landmark) + distance, value)
    with pytest.raises(CandelabraError, match=message):
        read_header(bytes(changed), "a.gguf", len(data))


def test_a_big_endian_file_is_refused(tmp_path):
    data = write(tmp_path / "a.gguf", endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(CandelabraError, match="big-endian"):
        read_header(data, "a.gguf", len(data))


@pytest.mark.parametrize(
    ("name", "role", "quant"),
    [
        ("Qwen3.5-27B-UD-Q4_K_XL.gguf", Role.MODEL, "UD-Q4_K_XL"),
        ("Q8_0/Qwen3.5-122B-A10B-Q8_0-00002-of-00004.gguf", Role.MODEL, "Q8_0"),
        ("IQ2_XXS/model.gguf", Role.MODEL, "IQ2_XXS"),
        ("qwen2.5-0.5b-instruct-q5_k_m.gguf", Role.MODEL, "Q5_K_M"),
        ("Llama-3.2-1B.i1-IQ4_NL.gguf", Role.MODEL, "IQ4_NL"),
        ("Qwen3.6-27B-MTP-MXFP4_MOE.gguf", Role.MODEL, "MXFP4_MOE"),
        ("Mistral-7B-Q6_K-imatrix.gguf", Role.MODEL, "Q6_K"),
        ("Qwen3-8B.gguf", Role.MODEL, None),
        ("mmproj-BF16.gguf", Role.MMPROJ, "BF16"),
        ("Qwen3.5-9B.mmproj-f16.gguf", Role.MMPROJ, "F16"),
        ("mtp-Qwen3.6-27B-Q8_0.gguf", Role.MTP, "Q8_0"),
        ("imatrix_unsloth.gguf", Role.IMATRIX, None),
        ("dflash-Qwen3.6-27B-BF16.gguf", Role.DRAFT, "BF16"),
    ],
)
def test_a_name_gives_the_role_and_the_quant(name, role, quant):
    assert (role_of(name), quant_of(name)) == (role, quant)


def test_splits_count_as_one_model():
    splits = [f"Q8_0/a-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    assert splits_of(splits[1]) == splits
    assert models_among([*splits[1:], "b.gguf", "._b.gguf", "mmproj-F16.gguf", "README.md"]) == [
        splits[0],
        "b.gguf",
    ]


def test_sidecars_are_ranked_by_title_and_then_by_quant():
    mmprojs = ["mmproj-a-Q8_0.gguf", "mmproj-BF16.gguf", "mmproj-F32.gguf", "mmproj-b-BF16.gguf"]
    mtps = ["mtp-a-Q4_0.gguf", "mtp-a-Q5_K_M.gguf", "mtp-a-BF16.gguf"]
    names = sorted([*mmprojs, *mtps, "elsewhere/mmproj-a-BF16.gguf"])
    assert sidecars_of("Q4_0/a-Q4_0.gguf", names, Role.MMPROJ) == mmprojs
    assert sidecars_of("a-Q4_0.gguf", names, Role.MTP) == mtps
