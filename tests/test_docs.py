import doctest
import re

import chatting
import numpy as np
import pytest
import torch
from harness import ROOT

import fewbits as fb
import fewbits.torch as fbt

LIKE_BUILTINS = ["abs", "all", "any", "divmod", "max", "min", "pow", "sum"]
PUBLIC = [(fb, name) for name in (*fb.__all__, *LIKE_BUILTINS)]
PUBLIC += [(module, name) for module in (fbt, fbt.optim) for name in module.__all__]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def code_of(page, language="python"):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    blocks = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    assert blocks
    return "\n".join(blocks)


@pytest.mark.parametrize(("module", "name"), PUBLIC, ids=[name for _, name in PUBLIC])
def test_docstrings(module, name, tmp_path, monkeypatch, threads):
    """Every example runs, and every function has one that calls it and shows a result."""
    monkeypatch.chdir(tmp_path)
    thing = getattr(module, name)
    names = {"np": np, "torch": torch, "fb": fb, name: thing}
    test = doctest.DocTestParser().get_doctest(thing.__doc__, names, name, None, 0)
    if module is fbt.optim or (callable(thing) and not isinstance(thing, type)):
        assert any(re.search(rf"\b{thing.__name__}\b", x.source) for x in test.examples)
        assert any(x.want for x in test.examples)
    assert not doctest.DocTestRunner().run(test).failed


def test_the_first_example_of_the_readme(capsys):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    exec(code, {})
    assert re.search(r"cpu\.\w+ +chosen", capsys.readouterr().out)


def test_the_overview_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text()
    listed = set(re.findall(r"`(\w+)[`(]", text))
    listed |= {part for name in re.findall(r"`(fewbits[\w.]+)`", text) for part in name.split(".")}
    assert {name for _, name in PUBLIC} - listed == set()


def test_the_overview_lists_exactly_the_public_attributes(tmp_path):
    text = (ROOT / "docs" / "api.md").read_text()
    q = fb.quantize(np.ones((2, 32)), "mxfp4")
    blocked = fb.to_layout(np.ones(2), "ND")
    fb.save(path := tmp_path / "q.safetensors", {"q": q})
    made = fb.pack(q), fb.load(path), fb.explain(fb.dequantize, q)
    report = fbt.quantize_(torch.nn.Linear(2, 2), "fp8")
    made += report, report.layers[0], fb.Codebook([0, 1]), fbt.fuse_(torch.nn.ReLU())
    made += (fbt.Recipe.named("fp8"),)
    for x in (q, q.scheme, q.scheme.element, blocked, blocked.layout, *made):
        row = re.search(rf"^\| `{type(x).__name__}` \|(.*)", text, re.MULTILINE)[1]
        assert set(re.findall(r"\w+", row)) == {name for name in dir(x) if name[0] != "_"}


GUIDES = ["api", "arrays", "compilers", "fusion", "layouts", "models", "quantizing", "training"]


@pytest.mark.parametrize("page", [*GUIDES, "tutorials/study-a-format", "tutorials/train"])
def test_the_examples_of_a_guide(page, tmp_path, monkeypatch):
    if page == "compilers":
        pytest.importorskip("torch", minversion="2.13")
    monkeypatch.chdir(tmp_path)
    exec(code_of(page), {"__name__": "example"})


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_tutorial_that_runs_a_model(is_real, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = SMOL if is_real else chatting.saved(tmp_path / "tiny").name
    exec(code_of("tutorials/run-a-model").replace(SMOL, name), {})


@pytest.mark.slow
@pytest.mark.parametrize("page", ["models", "checkpoints"])
def test_the_examples_that_download_a_model(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code_of(page, "py"), {})
    (saved,) = tmp_path.iterdir()
    assert any(isinstance(x, fb.Quantized) for x in fb.load(saved).values())
