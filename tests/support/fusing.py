"""Small models beside their fused copies."""

import copy

import torch
import transformers

import fewbits.torch as fbt

_SMALL = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_GATED = _SMALL | {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
_GATED |= {"pad_token_id": 0}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DECODERS = {
    "llama": _GATED | {"tie_word_embeddings": True},
    "qwen3": _GATED,
    "gemma3_text": _GATED
    | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": _GATED,
    "mistral": _GATED | {"sliding_window": 5},
    "gpt2": _SMALL | {"bos_token_id": 0, "eos_token_id": 0},
    "qwen3_moe": _GATED | _EXPERTS,
    "gpt_oss": _GATED | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6},
}
_TWO_SIDED = {"d_model": 64, "vocab_size": 96, "decoder_start_token_id": 1, "pad_token_id": 0}
_WHISPER = {"layers": 2, "attention_heads": 4, "ffn_dim": 96}
OTHERS = {
    "bert": (transformers.AutoModel, _SMALL | {"intermediate_size": 96}),
    "vit": (transformers.AutoModel, _SMALL | {"intermediate_size": 96, "image_size": 32}),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        _TWO_SIDED | {"d_ff": 96, "d_kv": 16, "num_layers": 2, "num_heads": 4},
    ),
    "whisper": (
        transformers.AutoModelForSpeechSeq2Seq,
        _TWO_SIDED
        | {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in _WHISPER.items()}
        | {"num_mel_bins": 8, "max_source_positions": 10, "bos_token_id": 1, "eos_token_id": 2}
        | {"suppress_tokens": None, "begin_suppress_tokens": None},
    ),
}


def small(name, scheme="q8_0", activations=None, **changes):
    kind, options = OTHERS.get(name) or (transformers.AutoModelForCausalLM, DECODERS[name])
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(name, **options | changes)).eval()
    with torch.no_grad():
        for x in model.parameters():  # so that norms, biases and positions all matter
            x += torch.randn_like(x) * (0.1 if name != "t5" else 0.02)
    if scheme:
        fbt.quantize_(model, scheme, activations=activations)
    return model


def pair(model, **options):
    """The model, a fused copy, and the copy's report."""
    fused = copy.deepcopy(model)
    return model, fused, fbt.fuse_(fused, **options)


def tokens(*shape, seed=0):
    return torch.randint(3, 96, shape, generator=torch.Generator().manual_seed(seed))


def generated(model, *args, new=10, **options):
    """The tokens, and the logits of each step."""
    options = {"max_new_tokens": new, "min_new_tokens": new, "pad_token_id": 0} | options
    result = model.generate(*args, output_logits=True, return_dict_in_generate=True, **options)
    return result.sequences, torch.stack(result.logits)


def assert_close(got, wanted, tolerance=1e-4):
    torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance)
