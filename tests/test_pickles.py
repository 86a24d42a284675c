"""Public names pickle by their public paths, older paths load, and sources are found."""

import inspect
import io
import pickle

import numpy as np
import pytest
import torch
import toys
from harness import DATA, run_python

import fewbits as fb
import fewbits.torch as fbt

BUILT_IN = ("abs", "all", "any", "divmod", "max", "min", "pow", "sum")
PUBLIC = {
    **{name: getattr(fb, name) for name in (*fb.__all__, *BUILT_IN)},
    **{f"torch.{name}": getattr(fbt, name) for name in fbt.__all__ if name != "optim"},
    **{f"torch.optim.{name}": getattr(fbt.optim, name) for name in fbt.optim.__all__},
}


def our_modules_in(data):
    """What a pickle loads as, and the modules of ours that it names."""
    named = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module)
            return super().find_class(module, name)

    return Watching(io.BytesIO(data)).load(), {x for x in named if x.startswith("fewbits")}


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_every_public_name_pickles_by_its_public_path(protocol):
    for path, thing in PUBLIC.items():
        loaded, modules = our_modules_in(pickle.dumps(thing, protocol))
        assert loaded is thing
        assert modules == {f"fewbits.{path}".rpartition(".")[0]}


def test_no_object_names_a_private_module(tmp_path):
    q, model = fb.quantize(np.ones((2, 32)), "mxfp4"), toys.toy("MixtralForCausalLM")
    report = fbt.quantize_(model, "mxfp4")
    model.save_pretrained(tmp_path)
    blocked = fb.to_layout(np.ones((2, 2), "float16"), "FRACTAL_NZ")
    others = q.scheme, blocked.layout, fb.explain(fb.dequantize, q), fb.NoKernelError("no")
    everything = q, fb.pack(q), blocked, model, report, *others
    assert our_modules_in(pickle.dumps(everything))[1] == {"fewbits", "fewbits.torch"}


def test_the_first_releases_names_load():
    loaded, modules = our_modules_in((DATA / "names1.pickle").read_bytes())
    assert all(thing is PUBLIC[path] for path, thing in loaded.items())
    assert len(loaded) > 150
    assert {"fewbits.ops.cast", "fewbits.ops.matmul", "fewbits.torch.converting"} < modules


def test_an_old_path_loads_before_anything_is_imported():
    script = "import pickle; print(pickle.loads(b'cfewbits.ops.cast\\ncast\\n.').__name__)"
    assert run_python(script) == "cast"


def test_torch_allows_a_class_by_its_public_path():
    torch.save(scheme := fb.Scheme("e5m2", (1, 8)), file := io.BytesIO())
    with torch.serialization.safe_globals([fb.Scheme, fb.Format]):
        assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == scheme


def test_the_source_of_every_class_and_function_is_found():
    for thing in PUBLIC.values():
        if inspect.isclass(thing):
            assert f"class {thing.__name__}" in inspect.getsource(thing)
        elif inspect.isfunction(thing):
            assert "def " in inspect.getsource(thing)
