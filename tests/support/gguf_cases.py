"""A small model of each family that is translated to and from GGUF, and tokenizers for them."""

import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors, trainers

VOCABULARY = 480
TEXT = "The 1234 quick foxes don't   jump,\n\n  über 5 lazy dogs 😀<|im_end|> and then they rest. "
_CORPUS = (torch.nn.Linear.__doc__ + torch.nn.Conv1d.__doc__).splitlines()
_TEMPLATE = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
_SIZES = {
    **{
        "hidden_size": 256,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "vocab_size": VOCABULARY,
    },
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256},
    **{"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 4}


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


def _llama3(context):
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "factor": 32.0}
    rope = _rope("llama3", original_max_position_embeddings=context, **bands)
    rope["rope_parameters"]["rope_theta"] = 5e5
    return rope | {"max_position_embeddings": 16384}


MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True, "attention_bias": True}),
    "llama 3": ("llama", _llama3(8192)),
    "llama 3, of other bands": ("llama", _llama3(32)),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": 128, **_rope("linear", factor=2.0)}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2": ("qwen2", _rope("yarn", factor=4.0, original_max_position_embeddings=64)),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen2_moe": ("qwen2_moe", _EXPERTS | {"shared_expert_intermediate_size": 32}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "gemma": ("gemma", {"head_dim": 32}),
    "gemma2": ("gemma2", _GEMMA | {"final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
}
IDS = torch.arange(7, 400, 31)[None]


def tokenizer(is_sentencepiece):
    special = ["<unk>", "<s>", "<|im_end|>"]
    if is_sentencepiece:
        made = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True))
        made.pre_tokenizer = pre_tokenizers.Metaspace()
        tokens = special + [f"<0x{i:02X}>" for i in range(256)]
        made.train_from_iterator(
            _CORPUS, trainers.BpeTrainer(vocab_size=470, special_tokens=tokens, show_progress=False)
        )
        made = tokenizers.Tokenizer(made.model)
        made.add_special_tokens(special)
        made.normalizer = normalizers.Replace(" ", "\u2581")
        made.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback()])
        made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    else:
        made = tokenizers.Tokenizer(tokenizers.models.BPE())
        level, alphabet = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            pre_tokenizers.ByteLevel.alphabet(),
        )
        made.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), level])
        made.decoder = decoders.ByteLevel()
        options = {"special_tokens": special, "initial_alphabet": alphabet, "show_progress": False}
        made.train_from_iterator(_CORPUS, trainers.BpeTrainer(vocab_size=470, **options))
    named = {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": _TEMPLATE}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, **named)


def save(folder, kind, settings):
    """Returns the model, in float32, and its tokenizer."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager"
    ).eval()
    with torch.no_grad():
        for x in model.parameters():  # so that norms, biases and positions all matter
            x += torch.randn_like(x) * (0.05 if x.ndim > 1 else 0.2)
    model.save_pretrained(folder)
    (words := tokenizer(kind.startswith(("gemma", "mi", "phi")))).save_pretrained(folder)
    return model, words


def logits(model):
    with torch.no_grad():
        return model(IDS).logits[0]


def distance(got, wanted):
    """The relative RMS error."""
    return float((got - wanted).norm() / wanted.norm())
