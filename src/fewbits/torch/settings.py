"""A model's configuration and tokenizer, as transformers itself builds them.

Only transformers' own code is ever run. It is given cleaned copies of the small files, because it
fails on a byte-order mark, and does not say which file is damaged.
"""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from fewbits.checkpoints import files, models
from fewbits.checkpoints.ggml import choosing
from fewbits.checkpoints.save import write_json
from fewbits.checkpoints.settings import Settings, brief

_TOKENIZER_JSON = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "chat_template.json"),
)


@contextmanager
def _clean_copies(folder: Path, others: Mapping[Path, Path]) -> Iterator[Path]:
    """A folder with the dense model's configuration, and these other files."""
    with tempfile.TemporaryDirectory() as name:
        config = models.unquantized(Settings.read(folder / files.CONFIG).raw)
        write_json(Path(name, files.CONFIG), config)
        for place, file in others.items():
            (copy := name / place).parent.mkdir(exist_ok=True)
            if place.name in _TOKENIZER_JSON:
                copy.write_text(json.dumps(Settings.read(file).raw))
            elif file.suffix == ".jinja":
                copy.write_text(file.read_text("utf-8-sig"), "utf-8")
            else:
                shutil.copyfile(file, copy)
        yield Path(name)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def architecture(name: object, folder: Path, model_class: Any) -> tuple[Any, Any]:
    """The model's class, and its configuration."""
    if not (folder / files.CONFIG).is_file():
        if adapter := Settings.read(folder / files.ADAPTER_CONFIG):
            base = brief(adapter.raw.get("base_model_name_or_path"))
            raise ValueError(
                f"{name} is an adapter for {base}, not a model. Load that model and call its "
                "load_adapter, or merge the two with PEFT."
            )
        raise ValueError(f"{name} has no {files.CONFIG}, which would say what model it is.")
    kind = Settings.read(folder / files.CONFIG).get("model_type", "")
    if not kind:
        raise ValueError(
            f"the {files.CONFIG} of {name} has no model_type, so it is not a transformers model. "
            "Load it with its own library, and call quantize_."
        )
    if kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{name} has the model_type {kind!r}, which transformers {transformers.__version__} "
            "does not know. If you trust its own code, load it yourself and call quantize_."
        )
    with _clean_copies(folder, {}) as copies:
        try:
            config = transformers.AutoConfig.from_pretrained(copies, trust_remote_code=False)
        except Exception as error:  # its validators raise classes of their own
            raise ValueError(
                f"the config.json of {name} is not valid: {_one_line(error)}"
            ) from None
    named = getattr(transformers, str((config.architectures or [""])[0]), None)
    is_fit = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    found: Any = model_class or (named if is_fit else transformers.AutoModelForCausalLM)
    if hasattr(found, "_model_mapping"):  # an Auto class
        if type(config) not in found._model_mapping:
            raise ValueError(f"{found.__name__} has no {kind} model. Pass model_class=.")
        found = found._model_mapping[type(config)]
    return found, config


def generation_config(kind: Any, folder: Path) -> Any:
    """The folder's generation settings, or None if it has none."""
    settings = Settings.read(folder / files.GENERATION_CONFIG)
    return kind.generation_config_class.from_dict(settings.raw) if settings else None


def tokenizer(name: object, folder: Path) -> Any:
    with _clean_copies(folder, files.companions(folder, files.TOKENIZER)) as copies:
        has_any = any(copies.glob("tokenizer*"))
        try:
            found = transformers.AutoTokenizer.from_pretrained(copies, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises nothing narrower
            if has_any:
                reason = _one_line(error).replace(str(copies), str(name))
                raise ValueError(f"the tokenizer of {name} does not load: {reason}") from None
            found = None
    if found is None or len(found) <= len(found.all_special_ids):
        advice = "" if choosing.is_named(name) else " Save one there, beside the model."
        raise ValueError(f"{name} has no tokenizer.{advice}")
    return found
