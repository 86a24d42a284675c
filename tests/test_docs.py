import doctest
import re

import numpy as np
import pytest
import torch
from harness import ROOT

import fewbits as fb
import fewbits.torch as fbt


def run(text, name, **names):
    example = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    assert not doctest.DocTestRunner().run(example).failed


@pytest.mark.parametrize("name", fb.__all__)
def test_docstrings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(getattr(fb, name).__doc__, name, np=np, fb=fb, **{name: getattr(fb, name)})


def test_the_first_example_of_the_readme(capsys):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    exec(code, {})
    assert re.search(r"cpu\.\w+ +chosen", capsys.readouterr().out)


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text()
    listed = set(re.findall(r"`(\w+)[`(]", text))
    hidden = {"abs", "all", "any", "divmod", "max", "min", "pow", "sum"}
    listed |= {part for name in re.findall(r"`(fewbits[\w.]+)`", text) for part in name.split(".")}
    assert {*fb.__all__, *hidden, *fbt.__all__, *fbt.optim.__all__} - listed == set()


def test_the_reference_lists_exactly_the_public_attributes(tmp_path):
    text = (ROOT / "docs" / "api.md").read_text()
    q = fb.quantize(np.ones((2, 32)), "mxfp4")
    blocked = fb.to_layout(np.ones(2), "ND")
    fb.save(path := tmp_path / "q.safetensors", {"q": q})
    made = fb.pack(q), fb.load(path), fb.explain(fb.dequantize, q)
    report = fbt.quantize_(torch.nn.Linear(2, 2), "fp8")
    made += report, report.layers[0], fb.Codebook([0, 1]), fbt.fuse_(torch.nn.ReLU())
    for x in (q, q.scheme, q.scheme.element, blocked, blocked.layout, *made):
        row = re.search(rf"^\| `{type(x).__name__}` \|(.*)", text, re.MULTILINE)[1]
        assert set(re.findall(r"\w+", row)) == {name for name in dir(x) if name[0] != "_"}


@pytest.mark.parametrize("page", ["training", "layouts", "models", "fusion", "arrays", "api"])
def test_the_examples_of_a_guide(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL
    )
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.slow
@pytest.mark.parametrize("page", ["models", "checkpoints"])
def test_the_examples_that_download_a_model(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL)
    exec("\n".join(blocks), {})
    (saved,) = tmp_path.iterdir()
    assert any(isinstance(x, fb.Quantized) for x in fb.load(saved).values())
