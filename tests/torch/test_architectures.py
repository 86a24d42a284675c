"""Every architecture of transformers, packed, run, saved, and loaded with and without fewbits.

A loader must give the model that was saved, or refuse it by name. Models are compared by every
weight, which covers the towers that text does not reach, and by their outputs.
"""

import contextlib
import copy
import itertools
import re

import pytest
import torch
import toys
import transformers
from fusing import generated, pair
from harness import ROOT

import fewbits as fb
import fewbits.torch as fbt

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.filterwarnings("ignore::fewbits.PerformanceWarning"),
]

# Each of these went wrong once. The rest are left to `make test-all`.
QUICK = {"Llama4ForCausalLM": "nvfp4", "NemotronHForCausalLM": "fp8", "PhimoeForCausalLM": "fp8"}
# By transformers alone, even in fp8 and with `portable=True`.
REFUSED = """Ernie4_5_VLMoeForConditionalGeneration InklingForConditionalGeneration
    Kimi_K25ForConditionalGeneration MistralLarge4ForConditionalGeneration
    Molmo2ForConditionalGeneration Molmo2TextModel Molmo3ForConditionalGeneration Molmo3TextModel
    Nemotron3_5TranscribeForConditionalGeneration UnlimitedOcrForConditionalGeneration
    """.split()  # noqa: SIM905
CASES = [
    pytest.param(name, scheme, marks=[] if QUICK.get(name) == scheme else [pytest.mark.slow])
    for name in toys.ARCHITECTURES
    if name not in toys.UNTESTED
    for scheme in ("fp8", "nvfp4")
]


def weights(model):
    """Every parameter, packed or not, as dense values."""
    found = dict(model.named_parameters(remove_duplicate=False))
    for path, module in model.named_modules(remove_duplicate=False):
        for name, x in vars(module).items():
            if isinstance(x, fbt.PackedWeight):
                found[f"{path}.{name}"] = x.dequantize()
        if type(module).__name__ == "SequentialLlama4TextExperts":  # compared as the usual stacks
            found = {name: x for name, x in found.items() if not name.startswith(f"{path}.")}
            both = [torch.cat([x.gate_proj.weight, x.up_proj.weight]).T for x in module]
            found[f"{path}.gate_up_proj"] = torch.stack(both)
            found[f"{path}.down_proj"] = torch.stack([x.down_proj.weight.T for x in module])
    return found


def assert_same_model(model, wanted, tolerance=1e-5):
    ours, theirs = weights(model), weights(wanted)
    assert {name for name in ours if not name.endswith("_scale")} <= theirs.keys()
    for name, x in theirs.items():
        torch.testing.assert_close(ours[name].float(), x, rtol=tolerance, atol=0, msg=name)
    if tolerance < 1e-4:  # with more, a router might choose another expert
        result, exact = toys.outputs(model), toys.outputs(wanted)
        assert (result - exact).norm() <= 1e-3 * exact.norm()


def assert_read_or_refused(kind, folder, wanted, scheme):
    """By transformers alone, which expands fp4 in bfloat16. Whether it was read."""
    is_late = not fb.load(folder).config["quantization_config"].get("dequantize")
    dtype = torch.bfloat16 if is_late and scheme != "fp8" else torch.float32
    try:
        theirs = kind.from_pretrained(folder, dtype=dtype)
    except ValueError as error:
        assert "fewbits.torch.from_pretrained" in str(error)  # noqa: PT017
        return False
    toys.outputs(theirs)  # some are expanded only by their first call
    assert_same_model(theirs, wanted, 1e-5 if scheme == "fp8" else 2**-6)
    return True


@pytest.mark.parametrize(("architecture", "scheme"), CASES)
def test_every_loader_gives_the_model_or_refuses(architecture, scheme, tmp_path, run):
    kind, model = getattr(transformers, architecture), toys.toy(architecture)
    model.save_pretrained(tmp_path / "dense")
    model = kind.from_pretrained(tmp_path / "dense")
    twin = copy.deepcopy(model)
    fbt.quantize_(model, scheme)
    for name, values in weights(model).items():
        twin.get_parameter(name).data = values.data.contiguous()
    assert_same_model(model, twin)
    assert_same_model(fbt.from_pretrained(tmp_path / "dense", scheme), twin)

    model.save_pretrained(tmp_path / "packed")
    assert_same_model(fbt.from_pretrained(tmp_path / "packed"), twin)
    if not assert_read_or_refused(kind, tmp_path / "packed", twin, scheme):
        model.save_pretrained(tmp_path / "packed", portable=True)
        is_read = assert_read_or_refused(kind, tmp_path / "packed", twin, scheme)
        assert is_read == (architecture not in REFUSED) or scheme != "fp8"

    run("quantize", tmp_path / "dense", tmp_path / "converted", "--scheme", scheme)
    run("dequantize", tmp_path / "converted", tmp_path / "expanded", "--dtype", "float32")
    expanded, report = kind.from_pretrained(tmp_path / "expanded", output_loading_info=True)
    assert not report["missing_keys"]
    assert_same_model(fbt.from_pretrained(tmp_path / "converted"), expanded)
    assert_read_or_refused(kind, tmp_path / "converted", expanded, scheme)


def _steps(model):
    """Its outputs on text and, if it generates, its logits for batches of several sizes."""
    yield from (toys.outputs(model) for _ in range(2))
    batch = torch.cat([toys.IDS + i for i in range(3)])
    for ids in (batch[:1, 1:6], batch[:2], batch[:, :7]):
        if model.can_generate() and model.main_input_name == "input_ids":
            options = {"attention_mask": (ids != 5).long(), "do_sample": False, "num_beams": 1}
            yield generated(model, ids, new=4, **options)[1].nan_to_num(0, 0, 0)


@pytest.mark.quick("T5Gemma2ForConditionalGeneration", "Qwen2VLForConditionalGeneration")
@pytest.mark.parametrize("architecture", sorted(set(toys.ARCHITECTURES) - set(toys.UNTESTED)))
def test_fusing_changes_no_result(architecture):
    fbt.quantize_(model := toys.toy(architecture), "q8_0")
    model, fused, _ = pair(model)
    wanted = list(itertools.islice(_steps(model), 2))
    with contextlib.suppress(Exception):  # some toys cannot generate from text alone
        wanted = list(_steps(model))
    for exact, result in zip(wanted, _steps(fused), strict=False):
        assert (result - exact).norm() <= 1e-3 * exact.norm()


def test_the_guide_gives_the_count():
    text = (ROOT / "docs" / "models.md").read_text()
    tested, everything = re.search(r"(\d+) of the (\d+)\s+causal", text).groups()
    assert int(everything) == len(toys.ARCHITECTURES)
    assert int(tested) == len(CASES) // 2
    assert f"alone loads {int(tested) - len(REFUSED)}," in text
