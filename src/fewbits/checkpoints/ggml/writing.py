"""Writing a transformers model as a GGUF file that llama.cpp runs, a tensor at a time."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fewbits.arrays.quantized import Quantized, global_factor
from fewbits.checkpoints import atomic, files, models
from fewbits.checkpoints.ggml import blocks, choosing, families, hyperparameters, vocabulary
from fewbits.checkpoints.ggml.tensors import PLAIN
from fewbits.checkpoints.settings import Settings, brief
from fewbits.formats.layout import Shape
from fewbits.formats.schemes import SCHEMES, Scheme, grids_of, in_words
from fewbits.ops.convert.cast import cast
from fewbits.ops.convert.quantize import dequantize
from fewbits.ops.convert.shuffle import Bytes

# For rows that are not whole super-blocks: the type with short blocks that loses no more.
_FALLBACKS = {
    **dict.fromkeys(("q2_k", "q3_k"), "q4_0"),
    **{"iq4_xs": "iq4_nl", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"},
}
_FILE_TYPES = {"q3_k": "Q3_K_S", "q4_k": "Q4_K_S", "q5_k": "Q5_K_S", "mxfp4": "MXFP4_MOE"}
_TEXT = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_SEEING = re.compile(r"^(model\.)?(vision_tower|multi_modal_projector)\.")
_WRITTEN = [family for family in families.FAMILIES if family.name != "phi3"]


def require_scheme(scheme: Scheme) -> None:
    if scheme.name not in blocks.WRITABLE:
        raise ValueError(
            f"a GGUF file cannot hold {in_words(scheme)}. Use one of {', '.join(blocks.WRITABLE)}."
        )


def _divides(scheme: Scheme, length: int) -> bool:
    return all(length % grid.extents(1)[0] == 0 for grid in grids_of(scheme).values())


def fitting(scheme: Scheme, length: int) -> Scheme | None:
    """The scheme for rows of this length, since GGUF has no short last block. None for floats."""
    choices = scheme, SCHEMES[_FALLBACKS.get(scheme.name, scheme.name)]
    return next((choice for choice in choices if _divides(choice, length)), None)


class _Tensor(NamedTuple):
    kind: str
    shape: Shape
    sources: list[str]  # several for a stack of experts


class Plan:
    """All that the file will say about a model, but for the types of its tensors.

    Raises:
        ValueError: llama.cpp would not run the same model.
    """

    def __init__(
        self, folder: Path, config: models.ModelConfig, shapes: Mapping[str, Shape]
    ) -> None:
        outer = Settings(dict(config or {}), files.CONFIG)
        text = outer.section("text_config") or outer
        kind = text.get("model_type", outer.get("model_type", ""))
        if not (family := next((x for x in _WRITTEN if x.name == kind), None)):
            raise ValueError(
                f"a GGUF file is written for a model_type of "
                f"{', '.join(x.name for x in _WRITTEN)}, but the source has "
                f"{brief(kind) if kind else 'none'}."
            )
        self._family, self.warnings = family, list[str]()
        self._keys, self._factors = hyperparameters.from_config(family, text)
        self._sources = self._named(shapes, outer.get("tie_word_embeddings", family.is_gemma))
        self._keys["vocab_size"] = count = shapes[self._sources["token_embd.weight"][0]][0]
        self._require_sizes(shapes)
        stated = (Settings.read(folder / files.GENERATION_CONFIG), outer, text)
        given = next(
            (x for each in stated if (x := each.raw.get("eos_token_id")) is not None), None
        )
        endings = given if isinstance(given, list) else [given]
        self._vocabulary = vocabulary.from_files(
            folder, count, [i for i in endings if type(i) is int]
        )
        if not self._vocabulary:
            self.warnings.append(
                "the source has no tokenizer, so the file takes only tokens, not text."
            )

    def _named(self, shapes: Mapping[str, Shape], is_tied: bool) -> dict[str, list[str]]:
        """The sources of each tensor, by llama.cpp's name."""
        table, found = families.names(self._family), dict[str, dict[int, str]]()
        for name in shapes:
            plain = _TEXT.sub("", name)
            is_repeat = is_tied and plain == "lm_head.weight"
            if _SEEING.search(name) or is_repeat or name.endswith("rotary_emb.inv_freq"):
                continue
            if not (theirs := families.renamed(models.EXPERT.sub("*", plain), table)):
                raise ValueError(
                    f"tensor {brief(name)} has no place in llama.cpp's {self._family.architecture}."
                )
            expert = models.EXPERT.search(plain)
            found.setdefault(theirs, {})[int(expert[0]) if expert else 0] = name
        if any(map(_SEEING.search, shapes)):
            self.warnings.append(
                "the file holds the language model alone, without its vision tower."
            )
        for module in table.values():
            for layer in range(self._keys["block_count"] if ".0." in module else 1):
                name = f"{module.replace('.0.', f'.{layer}.')}.weight"
                count = self._keys["expert_count"] if "_exps" in name else 1
                is_optional = module == "output" and is_tied
                if sorted(found.get(name, ())) != list(range(count)) and not is_optional:
                    raise ValueError(f"the source lacks what llama.cpp calls {name}.")
        return {name: [each[i] for i in sorted(each)] for name, each in found.items()}

    def _require_sizes(self, shapes: Mapping[str, Shape]) -> None:
        """llama.cpp loads no file whose tensors differ from what its metadata states."""
        keys, width = self._keys, self._keys["embedding_length"]
        wanted = {
            "attn_q": (keys["attention.head_count"] * keys["attention.key_length"], width),
            "attn_k": (keys["attention.head_count_kv"] * keys["attention.key_length"], width),
            "ffn_up": (keys["feed_forward_length"], width),
        }
        for name, (source, *_) in self._sources.items():
            if not (layer := families.LAYER.search(name)):
                continue
            shape = wanted.get(name[layer.end() :].removesuffix(".weight"), shapes[source])
            if int(layer[1]) >= keys["block_count"] or shapes[source] != shape:
                raise ValueError(
                    f"tensor {brief(source)} of shape {list(shapes[source])} does not fit the "
                    f"model that {files.CONFIG} describes."
                )

    @property
    def sources(self) -> set[str]:
        return {name for names in self._sources.values() for name in names}

    def _tensor(self, name: str, outlines: Mapping[str, Any]) -> _Tensor:
        """Vectors and routers are float32, as llama.cpp needs. What it has no type for is too."""

        def kind_of(x: Any) -> str:
            if len(x.shape) < 2 or "ffn_gate_inp" in name:
                return "f32"
            if not isinstance(x, Quantized):
                return {"float16": "f16", "bfloat16": "bf16"}.get(x.dtype.name, "f32")
            is_plain = x.order is None and global_factor(x) is None
            is_held = x.scheme.name in blocks.WRITABLE and _divides(x.scheme, x.shape[-1])
            return x.scheme.name if is_plain and is_held else "f32"

        sources = self._sources[name]
        if len(forms := {(kind_of(outlines[x]), tuple(outlines[x].shape)) for x in sources}) > 1:
            raise ValueError(f"the experts of {name} must all have one scheme and shape.")
        kind, shape = forms.pop()
        shape = shape[1:] if "gate_inp_shexp" in name else shape
        return _Tensor(kind, (len(sources), *shape) if "_exps" in name else shape, sources)

    def _bytes(self, name: str, kind: str, value: Any) -> Bytes:
        if kind in PLAIN:
            value = dequantize(value) if isinstance(value, Quantized) else cast(value, PLAIN[kind])
            value = value + 1 if families.holds_one(self._family, name) else value
            rows = np.ascontiguousarray(value).reshape(len(value), -1).view(np.uint8)
        else:
            rows = blocks.encode(value)
        picks = families.interleaving(
            self._family, name, len(rows), self._keys["attention.key_length"]
        )
        return rows if picks is None else rows[picks]

    def _describe(self, writer: Any, title: str, kinds: Counter[str]) -> None:
        import gguf

        commonest = kinds.most_common(1)[0][0]
        label = (
            "ALL_F32"
            if commonest == "f32"
            else f"MOSTLY_{_FILE_TYPES.get(commonest, commonest.upper())}"
        )
        writer.add_name(title.encode(errors="replace").decode())
        writer.add_file_type(gguf.LlamaFileType[label])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        own = {f"{self._family.architecture}.{key}": x for key, x in self._keys.items()}
        adders = {bool: "bool", int: "uint32", float: "float32", str: "string", list: "array"}
        for key, value in (own | (self._vocabulary or {"tokenizer.ggml.model": "none"})).items():
            if type(value) is int and value >= 2**32:
                raise ValueError(f"{key} is {value}, but a GGUF file holds it in 32 bits.")
            getattr(writer, f"add_{adders[type(value)]}")(key, value)

    def write(
        self, path: Path, outlines: Mapping[str, Any], produce: Callable[[str], Any]
    ) -> dict[str, int]:
        """Returns each source's size in the file. `produce` gives the value that was outlined."""
        import gguf

        if choosing.parts(path.name) != [path.name]:
            raise ValueError(f"{path.name} names a part of a split file. Choose another name.")
        tensors = {name: self._tensor(name, outlines) for name in self._sources}
        kinds = Counter(x.kind for name, x in tensors.items() if name[:4] == "blk." and x.shape[1:])
        sizes: dict[str, int] = {}
        with atomic.new_file(path) as staged:
            writer = gguf.GGUFWriter(staged, self._family.architecture)
            self._describe(writer, path.stem, kinds)
            for name, factors in self._factors.items():
                writer.add_tensor_info(name, factors.shape, factors.dtype, factors.nbytes)
            for name, (kind, shape, sources) in tensors.items():
                values, size = gguf.GGML_QUANT_SIZES[
                    number := gguf.GGMLQuantizationType[kind.upper()]
                ]
                nbytes = math.prod(shape) // values * size
                writer.add_tensor_info(name, shape, np.dtype(np.float32), nbytes, number)
                sizes |= dict.fromkeys(sources, nbytes // len(sources))
            try:
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_ti_data_to_file()
                for factors in self._factors.values():
                    writer.write_tensor_data(factors)
                for name, (kind, _, sources) in tensors.items():
                    parts = [self._bytes(name, kind, produce(source)) for source in sources]
                    writer.write_tensor_data(np.concatenate(parts) if parts[1:] else parts[0])
            finally:
                writer.close()
        return sizes
