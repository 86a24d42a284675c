"""GGUF files as collections of tensors. The gguf package writes them, and gives their values."""

import json
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from ggml_blocks import kind, written
from harness import guarded, run_python
from oracles import assert_same

import fewbits as fb
from fewbits.checkpoints.ggml import blocks, choosing
from fewbits.formats.packing import Bits
from fewbits.ops.convert import shuffle


def random_blocks(name, rng, shape=(3, 512)):
    """Any bytes, but for the scales that stand for no number."""
    values, size = gguf.GGML_QUANT_SIZES[kind(name)]
    rows = rng.integers(0, 256, (*shape[:-1], shape[-1] // values * size), np.uint8)
    return np.minimum(rows, 254) if "fp4" in name else rows


def values_of(name, rows):
    with np.errstate(all="ignore"):
        return gguf.dequantize(rows, kind(name))


@pytest.mark.filterwarnings("ignore:.*wider codes")
@pytest.mark.parametrize("name", blocks.READABLE)
def test_every_type_has_ggmls_values(name, rng, tmp_path):
    rows = random_blocks(name, rng, (2, 5, 512))
    q = fb.load(written(tmp_path / "a.gguf", {"w": (name, rows)}))["w"]
    assert_same(fb.dequantize(q), values_of(name, rows))
    assert q.nbytes < (2.2 if blocks.is_widened(name) else 1.05) * rows.nbytes
    if name in blocks.WRITABLE:
        assert_same(values_of(name, blocks.encode(q)), values_of(name, rows))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["q4_0", "q3_k", "iq4_xs"])
def test_blocks_on_every_tier_and_beside_a_guard_page(name, rng, backend):
    rows = random_blocks(name, rng)
    for at_end in (False, True):
        q = blocks.decode(name, guarded(rows, at_end), (3, 512))
        assert (blocks.encode(q) == rows).all()
    assert_same(fb.dequantize(q), values_of(name, rows))


@pytest.mark.parametrize("bits", [2, 3, 4, 7, 8])
def test_codes_are_packed_as_everywhere_else(bits, rng):
    for length in (0, 1, 31, 64, 77):
        codes = rng.integers(0, 2**bits, (2, 3, length), np.uint8)
        assert np.array_equal(packed := shuffle.pack_codes(codes, bits), Bits(bits).pack(codes))
        assert np.array_equal(shuffle.unpack_codes(packed, bits, length), codes)


def test_wider_codes_get_one_warning_with_their_cost(rng, tmp_path):
    tensors = {x: (x, random_blocks(x, rng, (64, 4096))) for x in ("iq2_xxs", "tq1_0", "q8_0")}
    with pytest.warns(
        UserWarning, match=r"2 tensors in IQ2_XXS, TQ1_0.* 0\.18 MB .* 0\.12 MB"
    ) as caught:
        dict(fb.load(written(tmp_path / "a.gguf", tensors)))
    assert len(caught) == 1


@pytest.fixture
def mixed(rng):
    plain = {"norm": np.arange(4, dtype="f4"), "half": np.ones((2, 3), "f2"), "ids": np.arange(3)}
    return plain | {
        f"blk.{i}.w": (x, random_blocks(x, rng)) for i, x in enumerate(("q4_k", "q6_k"))
    }


def test_no_torch_is_needed(mixed, tmp_path):
    path, out = written(tmp_path / "Mixed.GGUF", mixed, {"a.list": ["x", "é"]}), tmp_path / "out"
    script = f"""
        import sys, fewbits as fb
        from fewbits.cli import main
        assert fb.load({str(path)!r}).metadata["a.list"] == ["x", "é"]
        main(["inspect", {str(path)!r}, "--json"])
        sys.stdout = sys.stderr
        main(["dequantize", {str(path)!r}, {str(out)!r}, "--dtype", "float32"])
        assert not {{"torch", "transformers"}} & set(sys.modules)
    """
    report = json.loads(run_python(script))
    assert (report["convention"], set(report["formats"])) == (
        "GGUF",
        {"q4_k", "q6_k", "float32", "float16", "int64"},
    )
    for name, x in fb.load(out).items():
        assert_same(x, values_of(*mixed[name]) if "blk" in name else mixed[name])


def test_any_name_can_be_printed_to_a_pipe(tmp_path):
    path = written(tmp_path / "a.gguf", {"重み": np.ones(4, np.float32)})
    command = [sys.executable, "-m", "fewbits", "inspect", path]
    assert "重み" in subprocess.run(command, capture_output=True, check=True).stdout.decode()


def test_a_split_file_opens_by_any_part_or_its_folder(mixed, tmp_path):
    written(tmp_path / "m.gguf", mixed, split_max_tensors=2)
    first, second, third = sorted(tmp_path.iterdir())
    for source in (first, third, tmp_path, f"{tmp_path}:m"):
        assert set(fb.load(source)) == set(mixed)
    with pytest.raises(ValueError, match="5 tensors in 3 parts, but 2 in 1"):
        fb.load(first.rename(tmp_path / "blob"))
    with pytest.raises(FileNotFoundError, match="m-00001-of-00003"):
        fb.load(second)


def test_a_file_cut_short_anywhere_gets_one_line(mixed, tmp_path):
    whole = written(path := tmp_path / "a.gguf", mixed, {"a.list": ["x", "y"]}).read_bytes()
    for length in (*range(400), len(whole) - 40):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"^load: \S+ is (truncated|not a GGUF file)[^\n]*$"):
            fb.load(path)


def _text(x):
    return struct.pack("<Q", len(x)) + x


def _file(keys=(), tensors=(), counts=None, version=3):
    counts = struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys))))
    return b"GGUF" + counts + b"".join((*keys, *tensors)) + bytes(512)


def _entry(name=b"w", shape=(32,), type=0, offset=0):
    return _text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type, offset)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (_file(counts=(2**60, 0)), "claims"),
        (_file(counts=(0, 2**60)), "claims"),
        (_file([struct.pack("<Q", 2**63)]), "runs past"),
        (_file([_text(b"k") + struct.pack("<IIQ", 9, 8, 2**50)]), "lists past"),
        (_file([_text(b"k") + struct.pack("<IIQ", 9, 9, 1)]), "type 9"),
        (_file([_text(b"k") + struct.pack("<II", 4, 1)] * 2), "twice"),
        (_file([_text(b"general.alignment") + struct.pack("<II", 4, 0)]), "alignment"),
        (_file(version=1), "version 1"),
        (_file(version=3 << 24), "big-endian"),
        (_file(tensors=[_entry(shape=(2**40, 2**40))]), "ends at byte"),
        (_file(tensors=[_entry(shape=(1,) * 9)]), "9 axes"),
        (_file(tensors=[_entry(offset=2**62)]), "ends at byte"),
        (_file(tensors=[_entry(offset=4)]), "not aligned"),
        (_file(tensors=[_entry(), _entry(b"v", offset=32)]), "overlap"),
        (_file(tensors=[_entry(), _entry(offset=128)]), "twice"),
        (_file(tensors=[_entry(shape=(33,), type=2)]), "whole blocks of Q4_0"),
        (_file(tensors=[_entry(shape=(128,), type=41)]), "Q1_0"),
        (_file(tensors=[_entry(type=99)]), "type 99"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_lying_header_is_refused(content, words, tmp_path, run):
    (path := tmp_path / "a.gguf").write_bytes(content)
    assert words in run("inspect", path, status=1)


def test_a_tag_chooses_one_file():
    names = [
        "m-Q4_K_M.gguf",
        "m-IQ4_XS.gguf",
        "m-Q4_K.gguf",
        "m.F16.gguf",
        "mmproj-F16.gguf",
        "m-BF16.gguf",
    ]
    names += [f"Q8_0/m-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)] + ["a-Q2_K.gguf", "b-Q2_K.gguf"]
    for tag, index in {
        "q4_k_m": 0,
        "Q4_K": 2,
        "f16": 3,
        "Q8_0": 6,
        "a-Q2_K": 8,
        names[1]: 1,
    }.items():
        assert choosing.choose("x", names, tag) == names[index]
    with pytest.raises(ValueError, match=r"2 GGUF files that match 'Q2_K'.*a-Q2_K, b-Q2_K\.$"):
        choosing.choose("x", names, "Q2_K")
    with pytest.raises(FileNotFoundError, match=r"no GGUF files that match 'Q4'.*m-Q4_K_M"):
        choosing.choose("x", names, "Q4")


def test_save_says_that_it_writes_no_gguf_file(tmp_path):
    with pytest.warns(UserWarning, match="will be a folder of safetensors"):
        fb.save(tmp_path / "model.GGUF", {"w": np.ones(2)})
