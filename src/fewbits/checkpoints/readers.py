"""What transformers and vLLM would make of a model that we write.

Every loader must give the model that was saved, or an error. So where one would silently misread
the files, they are written so as to stop it. The behaviour described is that of transformers 5.27
and vLLM 0.36.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fewbits.checkpoints import llama4, models
from fewbits.checkpoints.conventions import compressed_tensors, gpt_oss, own
from fewbits.checkpoints.placement import Placed
from fewbits.checkpoints.settings import brief
from fewbits.formats.dtypes import E4M3FN, FLOAT32
from fewbits.formats.schemes import SCHEMES, WHOLE, Scheme, block_shape, in_words

# The matrices of a model whose modules transformers names exactly as the file does.
_PLAIN_DECODER = re.compile(
    r"(lm_head|model\.(embed_tokens|layers\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj))"
    r"\.weight"
)
# transformers splits or permutes some layers of these models as it loads them. It drops the scales
# if it is to expand the layers then, and otherwise gets them right only if each row has its own.
# The sweep of architectures in the tests finds such models.
_REARRANGED = """dinov2 dinov2_with_registers gte hrm_text jina_embeddings_v3 kimi_k25 lara_mini
    minimax_m3_vl mistral_large4 nomic_bert param2moe qianfan_ocr radio sapiens2
    sarvam_moe""".split()  # noqa: SIM905
# transformers misreads these models, however it expands them.
_MISREAD = """ernie4_5_vl_moe inkling_mm_model molmo2_text molmo3_text nemo_speechlm
    unlimited_ocr""".split()  # noqa: SIM905
# transformers fails on these models if their codes are packed several to a byte.
_ONLY_BYTES = ("inkling2_text", "inkling2_loop_text", "olmo_hybrid", "ovis2_5", "step3p7")


def expands_on_loading(config: Mapping[str, Any], placed: Sequence[Placed]) -> bool:
    """Whether transformers should expand each tensor that has a scale as it loads it.

    Otherwise it finds the quantized layers by name, after renaming them, and expands them on the
    first call of the outermost module. Either step can go wrong. But expanding on loading assumes
    that all layers have one scheme.
    """
    compressed = _compressed(placed)
    return (
        len({item.scheme for item in compressed}) == 1
        and models.types(config).isdisjoint(_REARRANGED)
        and not any("weight." in item.name for item in compressed)  # it takes that for the tensor
    )


def only_ours(placed: Sequence[Placed]) -> list[Placed]:
    """The values that no other library can read. A model has only one `quant_method`."""
    hidden = {own.NAME, gpt_oss.NAME} if _compressed(placed) else {own.NAME}
    return [item for item in placed if item.convention in hidden]


def why_not_transformers(config: Mapping[str, Any], placed: Sequence[Placed]) -> str | None:
    """Why transformers would not load the model that was saved, or None if it would."""
    if private := only_ours(placed):
        first = brief(private[0].name)
        return f"only fewbits can read {len(private)} of the tensors, such as {first}"
    compressed, kinds = _compressed(placed), models.types(config)
    is_llama4 = llama4.applies(config)
    is_misplaced = llama4.is_stack if compressed else llama4.is_part
    if is_llama4 and any(is_misplaced(item.name) for item in placed):
        return "transformers would not find Llama 4's experts, as they are stored"
    for item in compressed:
        assert item.scheme is not None
        is_by_row = item.global_scale is None and _block_height(item) == 1
        troubled = [*_MISREAD, *([] if is_by_row else _REARRANGED)]
        if item.scheme.element.bits < 8:
            troubled += _ONLY_BYTES
        if found := kinds.intersection(troubled):
            return f"transformers 5.27 cannot read {min(found)} in {in_words(item.scheme)}"
        is_merged = _is_expert(item) and not is_llama4
        if is_merged and item.scheme in (SCHEMES["nvfp4"], SCHEMES["mxfp8"]):
            return f"transformers 5.27 misreads the scales of {item.scheme} experts"
        if is_merged and item.scheme.has_zero_point:
            return "transformers 5.27 does not read the zero points of experts"
    if compressed and not expands_on_loading(config, placed) and _needs_names(config, placed):
        return "transformers would tell this model's layers apart by names that it may change"
    return None


def _needs_names(config: Mapping[str, Any], placed: Sequence[Placed]) -> bool:
    """Whether the linear layers are in several schemes, or some are dense, and may be renamed."""
    matrices = [item for item in placed if len(item.shape) > 1]
    if "text_config" not in config and all(_PLAIN_DECODER.fullmatch(x.name) for x in matrices):
        return False
    schemes = {
        item.scheme
        for item in matrices
        if models.is_linear(item.name, item.shape, config)
        and (item.scheme or not models.delicate_part(item.name, item.shape, config))
    }
    return len(schemes) > 1


def unequal_global_scales(placed: Sequence[Placed]) -> Placed | None:
    """A weight that vLLM would join to others of different global scales, keeping only one."""
    for parts in _joined(placed):
        if len({item.global_scale for item in parts if item.scheme == SCHEMES["nvfp4"]}) > 1:
            return parts[0]
    return None


def why_not_vllm(placed: Sequence[Placed], has_activations: bool) -> Iterator[str]:
    """Why vLLM will refuse the model, and what to do about it."""
    if item := unequal_global_scales(placed):
        yield (
            f"it joins {brief(item.name)} to layers whose global scales differ. Quantize them with "
            "the same global_scale."
        )
    experts = [item for item in _compressed(placed) if _is_expert(item)]
    if not has_activations and any(_is_fp8(item.scheme) for item in experts):
        yield (
            "it takes FP8 experts only with FP8 activations. Declare those with "
            '--activations fp8, or activations="fp8".'
        )
    for parts in _joined(placed):
        # The last part may be ragged, since no block comes after it. In an expert none may be.
        for item in parts if _is_expert(parts[0]) else parts[:-1]:
            assert item.scheme is not None
            if (height := _block_height(item)) != WHOLE and item.shape[0] % height:
                yield (
                    f"it joins {brief(item.name)} to other layers, but the blocks of "
                    f"{in_words(item.scheme)} do not divide its {item.shape[0]} rows. Use fp8."
                )
                return


def _compressed(placed: Sequence[Placed]) -> list[Placed]:
    return [item for item in placed if item.convention == compressed_tensors.NAME]


def _joined(placed: Sequence[Placed]) -> list[list[Placed]]:
    by_name = {item.name: item for item in _compressed(placed)}
    return [[by_name[name] for name in names] for names in models.joined(by_name)]


def _block_height(item: Placed) -> int:
    assert item.scheme is not None
    return block_shape(item.scheme, 2)[0]


def _is_expert(item: Placed) -> bool:
    return bool(models.EXPERT.search(item.name))


def _is_fp8(scheme: Scheme | None) -> bool:
    return scheme is not None and (scheme.element, scheme.scale) == (E4M3FN, FLOAT32)
