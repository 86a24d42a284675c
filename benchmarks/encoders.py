"""all-MiniLM-L6-v2 in int8, beside ONNX Runtime's int8 model of it."""

import sys
from functools import partial
from pydoc_data.topics import topics

import huggingface_hub
import numpy as np
import onnxruntime
import torch
import transformers

import fewbits as fb
import fewbits.torch as fbt
from benchmarks import tables, timing
from benchmarks.cases import Case

MODEL, _EXPORTED = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"


def _onnx_runtime():
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = fb.get_num_threads()
    path = huggingface_hub.hf_hub_download(_EXPORTED, "onnx/model_quantized.onnx")
    session = onnxruntime.InferenceSession(path, settings)
    return lambda given: session.run(None, {key: x.numpy() for key, x in given.items()})[0]


@torch.inference_mode()
def _hidden(model, given):
    return model(**given).last_hidden_state.numpy()


def measure(rounds):
    """Times, and the relative RMS error of the last hidden state against the float32 model's."""
    text = " ".join(" ".join(topics.values()).split())[:50_000]
    every = transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
    exact, theirs = transformers.AutoModel.from_pretrained(MODEL), _onnx_runtime()
    ours = partial(_hidden, fbt.from_pretrained(MODEL, "int8", activations="int8"))
    for rows, length in ((1, 16), (32, 128)):
        ids = torch.tensor(every[: rows * length]).view(rows, length)
        given = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        wanted = _hidden(exact, given)
        own, other = (
            np.linalg.norm(run(given) - wanted) / np.linalg.norm(wanted) for run in (ours, theirs)
        )
        case = Case(partial(ours, given), own, [(1, {"ONNX Runtime": partial(theirs, given)})])
        yield timing.measure(f"{rows} x {length} tokens", case, rounds) | {
            "peer_error": float(other)
        }


if __name__ == "__main__":
    print(tables.markdown(*tables.TABLES["encoder"](list(measure(int(sys.argv[1]))))))
