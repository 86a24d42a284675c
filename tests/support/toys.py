"""Every text and vision-language architecture of transformers, shrunk to a toy.

A toy starts from the architecture's default configuration. Sizes are recognized by their names, and
`_EXCEPTIONS` has what else a model type needs.
"""

import copy
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

_MAPPINGS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
ARCHITECTURES = sorted({name for mapping in _MAPPINGS for name in mapping.values()})

# Why there is no toy of these.
UNTESTED = {
    **dict.fromkeys(
        (
            "FastVlmForConditionalGeneration",
            "Gemma3nForConditionalGeneration",
            "PerceptionLMForConditionalGeneration",
        ),
        "it needs timm",
    ),
    **dict.fromkeys(
        ("Gemma4AssistantForCausalLM", "Gemma4UnifiedAssistantForCausalLM"),
        "it runs on another model's keys and values",
    ),
    **dict.fromkeys(
        ("PI0ForConditionalGeneration", "PI05ForConditionalGeneration"), "it drives a robot"
    ),
    "VoxtralRealtimeForConditionalGeneration": "it runs on a stream of sound",
}

VOCABULARY, LAYERS = 160, 2
IDS = torch.tensor([[5, 9, 55, 3, 11, 40, 7, 21]])

_SIZES = {
    VOCABULARY: """vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size shape_vocab_size
        vocab_size_per_layer_input entity_vocab_size encoder_hash_byte_group_vocab
        unpadded_vocab_size num_embeddings""",
    128: """intermediate_size ffn_dim d_ff n_inner d_inner dff ffn_hidden_size encoder_ffn_dim
        decoder_ffn_dim hidden_dim intermediate_size_mlp dense_intermediate_size mlp_dim dim_ff
        prefix_dense_intermediate_size decoder_intermediate_size mlp_only_intermediate_size
        alignment_intermediate_size feed_forward_size codebook_size""",
    96: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size""",
    64: """hidden_size d_model n_embd embed_dim emb_dim dim embedding_size embedding_dim d_latents
        word_embed_proj_dim out_hidden_size projection_dim lru_width attention_hidden_size
        mm_embed_dim text_hidden_size vision_hidden_size cross_attention_hidden_size codebook_dim
        encoder_hidden_size pooler_hidden_size input_embedding_size output_embedding_size
        projector_hidden_size output_proj_dims hidden_size_global mamba_d_ssm audio_hidden_size
        decoder_hidden_size image_token_embed_dim latent_channels ple_embed_dim""",
    32: """head_dim d_kv d_head dim_head kv_channels global_head_dim q_lora_rank kv_lora_rank
        o_lora_rank v_head_dim swa_head_dim index_head_dim linear_key_head_dim linear_head_dim
        linear_value_head_dim hidden_size_per_layer_input qk_head_dim base_channels""",
    16: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size
        mamba_chunk_size chunk_size""",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts num_filters",
    2: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_key_value_heads num_kv_heads n_kv_heads num_experts_per_tok
        num_experts_per_token moe_topk moe_k top_k_experts index_n_heads linear_num_key_heads
        linear_num_value_heads linear_num_heads o_groups swa_num_attention_heads
        swa_num_key_value_heads num_encoder_attention_heads num_decoder_attention_heads
        num_query_groups num_self_attends_per_block""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_expert_group",
    0: "num_kv_shared_layers",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = """num_hidden_layers n_layer n_layers num_layers depth encoder_layers decoder_layers
    num_decoder_layers num_encoder_layers num_blocks decoder_num_layers""".split()  # noqa: SIM905
# Some default configurations leave these out, although their models need them.
_NEEDED = ("vocab_size", "head_dim", "num_key_value_heads", "num_experts_per_tok")


def _rope(**changes):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **changes}}


_MROPE = _rope(mrope_section=[4, 6, 6], partial_rotary_factor=1.0)
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32}
_HYBRID = ["linear_attention", "full_attention"]
_VOCABULARY_MAP = {"vocabulary_map": {"<image>": 150, "<|extra_200|>": 151}}
_EXCEPTIONS = {
    **dict.fromkeys(("glm4v_text", "glm4v_moe_text", "glm_ocr_text", "paddleocr_vl_text"), _MROPE),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text"), _MROPE),
    **dict.fromkeys(("chameleon", "emu3"), _VOCABULARY_MAP),
    "apertus1p5": {
        "image_token_offset": 16,
        "audio_token_offset": 144,
        "text_config": {"vocab_size": 272},
    },
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96},
    "dory": {
        "layer_types": ["sliding_attention", "mlp"] * 3,
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2),
        "num_hidden_layers": 6,
    },
    "dots3_note_text": {"per_layer_config": {1: {"head_dim": 32}}, "head_dim": 32},
    "dots3_note": {
        "audio_config": {"hidden_size": 64, "adapter_input_size": 64, "adapter_output_size": 64},
        "vision_config": {"hidden_size": 64, "adapter_in_dim": 64, "adapter_out_dim": 64},
    },
    "esm": {"pad_token_id": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "ernie4_5_vl_moe_text": _rope(mrope_section=[6, 6, 4]) | {"moe_intermediate_size": [96, 32]},
    "falcon_h1": {"mamba_n_heads": 2, "mamba_d_head": 32},
    "florence_vision": {
        "depths": [1] * 4,
        "embed_dim": [32] * 4,
        "num_heads": [2] * 4,
        "num_groups": [2] * 4,
    },
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/7",
        "spatial_target_layers": [0, 0, 1, 1],
    },
    "granitemoehybrid": _MAMBA | {"layer_types": _HYBRID},
    "hunyuan_vl_text": _MROPE,
    "hy_v4_vl_text": _rope(mrope_section=[2, 3, 3]),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention"],
        "index_layers": [1],
        "index_num_heads": 1,
        "kv_source_layers": [0, 1],
        "mlp_only_layers": [0],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "mistral4": {"head_dim": 32},
    "molmo2": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "molmo3": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 16,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "step3p5": {"sliding_window": 16},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["hybrid"] * 2, "attention_hidden_size": 128},
    "zamba2": {
        "layers_block_type": ["hybrid"] * 2,
        "hybrid_layer_ids": [0, 1],
        "mamba_headdim": 16,
        "attention_hidden_size": 128,
        "attention_head_dim": 64,
    },
    "zaya": {"num_experts_per_tok": 1},
}
_OWN_EXCEPTIONS = {
    "ReformerModelWithLMHead": {"is_decoder": True},
    "T5GemmaEncoderModel": {"is_encoder_decoder": False},
}


def _shrunk_value(name, value, depths):
    if name == "per_layer_config":  # the second layer is then of the rarer kind
        return value and {1: _shrunk(next(iter(value.values())))}
    if isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
        return _shrunk(value)
    if isinstance(value, list) and len(value) in depths and len(value) > LAYERS:
        return [value[0], next((x for x in value if x != value[0]), value[0])]
    if type(value) is int and name.endswith(("token_id", "_index")) and value >= VOCABULARY:
        return VOCABULARY - 1 - value % 64
    if (type(value) is int and value > 0) or (value is None and name in _NEEDED):
        return LAYERS if name in _DEPTHS else _SMALL.get(name, value)
    return value


def _shrunk(settings):
    depths = {settings[name] for name in _DEPTHS if isinstance(settings.get(name), int)}
    small = {name: _shrunk_value(name, value, depths) for name, value in settings.items()}
    if "qk_rope_head_dim" in small and small.get("head_dim"):
        small["head_dim"] = small["qk_rope_head_dim"]
    rope = small.get("rope_parameters")
    if isinstance(rope, dict) and "mrope_section" in rope:
        pairs = int(16 * rope.get("partial_rotary_factor", 1))
        small["rope_parameters"] = rope | {"mrope_section": [pairs // 4, pairs // 4, pairs // 2]}
    return _merged(small, _EXCEPTIONS.get(small.get("model_type"), {}))


def _merged(settings, changes):
    merged = dict(settings)
    for name, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(merged.get(name), dict)
        merged[name] = _merged(merged[name], value) if is_nested else value
    return merged


def toy(architecture, **changes):
    """A model in float32, with seeded random weights."""
    kind = getattr(transformers, architecture)
    settings = _shrunk(kind.config_class().to_dict()) | _OWN_EXCEPTIONS.get(architecture, {})
    config = kind.config_class.from_dict(_merged(settings, changes))
    with torch.device("meta"):
        count = kind(copy.deepcopy(config)).num_parameters()
    assert count < 30e6, f"{count} parameters are no toy"
    torch.manual_seed(0)
    return kind(config).float().eval()


def _inputs(model):
    """Text, and an image if the model will not run without one."""
    torch.manual_seed(0)
    config, taken = model.config, inspect.signature(model.forward).parameters
    given = {"input_ids": IDS, "use_cache": False}
    if config.is_encoder_decoder:
        given["decoder_input_ids"] = IDS
    match config.model_type:
        case "blip" | "blip-2" | "instructblip" | "kosmos-2" | "idefics" | "instructblipvideo":
            frames = [4] * (config.model_type in ("idefics", "instructblipvideo"))
            side, count = config.vision_config.image_size, getattr(config, "num_query_tokens", 0)
            given["pixel_values"] = torch.randn(1, *frames, 3, side, side)
            if count:  # the image's features take the place of these tokens
                config.image_token_index = config.video_token_index = 150
                room = torch.full((1, count * (frames or [1])[0]), 150)
                given["input_ids"] = torch.cat([room, IDS], 1)
            if config.model_type == "kosmos-2":
                mask = (torch.arange(72) < 64)[None]
                given |= {"input_ids": IDS.repeat(1, 9), "image_embeds_position_mask": mask}
            if config.model_type == "idefics":
                given["image_attention_mask"] = torch.ones(1, 8, 4, dtype=torch.bool)
            if "qformer_input_ids" in taken:
                given["qformer_input_ids"] = IDS
        case "vision-encoder-decoder" | "pp_formulanet":
            side = getattr(config, "vision_config", None) or config.encoder
            given["pixel_values"] = torch.randn(1, 3, side.image_size, side.image_size)
            del given["input_ids"]
        case "pix2struct":
            given["flattened_patches"] = torch.rand(1, 4, 770)
            del given["input_ids"]
        case "udop":
            given["bbox"] = torch.rand(1, 8, 4)
    return given


def outputs(model):
    given = _inputs(model)
    with torch.no_grad():
        return model(**given)[0]
