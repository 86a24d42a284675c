"""A tokenizer, between tokenizer.json and a GGUF file's metadata.

llama.cpp has byte-level BPE, which it calls "gpt2", and SentencePiece's, which it calls "llama".
transformers reads both, but it needs torch for that, goes one way only, and splits text in GPT-2's
way wherever it does not know the file's.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fewbits.checkpoints.settings import Settings, brief
from fewbits.errors import warn

TOKENIZER, SETTINGS, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_MODELS = ("gpt2", "llama")
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # the types of token
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # ours, and llama.cpp's
# llama.cpp ends an answer at any of these, whatever the metadata says.
_ENDINGS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>")
_SPACE = "\u2581"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENGLISH, _BEFORE = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_words(digits: str, letter: str = r"\p{L}", letters: str = r"\p{L}") -> str:
    return rf"{_ENGLISH}|{_BEFORE}{letter}+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_BEFORE}{_UPPER}*{_LOWER}+{ending}|{_BEFORE}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


class _Splitting(NamedTuple):
    """How text is split before any pair is merged."""

    names: str  # that llama.cpp has for it; the first is written
    patterns: tuple[str, ...]  # which apply one after another
    is_llamas: bool = False  # a word in the vocabulary is never split, and text starts with BOS


_SPLITTINGS = [
    _Splitting("gpt-2 phi-2 mpt olmo jais roberta-bpe", (_GPT2,)),
    _Splitting("smollm starcoder refact command-r codeshell exaone minerva-7b", (r"\p{N}", _GPT2)),
    _Splitting(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2", (_by_words(r"\p{N}{1,3}"),), True
    ),
    _Splitting("dbrx smaug-bpe", (_by_words(r"\p{N}{1,3}"),)),
    _Splitting("qwen2 deepseek-r1-qwen stablelm2 megrez", (_by_words(r"\p{N}"),)),
    _Splitting("qwen35", (_by_words(r"\p{N}", r"[\p{L}\p{M}]", r"\p{L}\p{M}"),)),
    _Splitting("tekken", (_by_case(r"\p{N}"),), True),
    _Splitting("gpt-4o llama4 minimax-m2", (_by_case(r"\p{N}{1,3}", f"{_ENGLISH}?"),)),
]


def _key(name: str) -> str:
    return f"tokenizer.ggml.{name}"


def _splitting_named(metadata: Settings) -> _Splitting:
    name = metadata.get(_key("pre"), "default")
    if name == "default":
        warn(
            f"{metadata.where} does not say how to split text, so that is done as for GPT-2.",
            UserWarning,
        )
        return _SPLITTINGS[0]
    if found := next((x for x in _SPLITTINGS if name in x.names.split()), None):
        return found
    raise ValueError(
        f"{metadata.where} splits text as {brief(name)} does, which is not known here."
    )


def _byte_level(metadata: Settings, splitting: _Splitting) -> dict[str, Any]:
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    steps = [*(split | {"pattern": {"Regex": x}} for x in splitting.patterns), level]
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"merges": metadata.names(_key("merges")), "ignore_merges": splitting.is_llamas},
        "decoder": level,
    }


def _numbers(metadata: Settings, name: str, count: int, default: float) -> list[Any]:
    found: list[Any] = metadata.get(_key(name), [default] * count)
    if len(found) != count or (found and isinstance(found[0], str)):
        raise ValueError(f"{metadata.where}: {_key(name)} must have a number for each token.")
    return found


def _sentencepiece(metadata: Settings, tokens: list[str], types: list[int]) -> dict[str, Any]:
    """It merges whichever pair makes the token of the best score, so all such pairs are listed."""
    scores = _numbers(metadata, "scores", len(tokens), 0.0)
    pieces = {token for token, kind in zip(tokens, types, strict=True) if kind == _NORMAL}
    ranked = (tokens[i] for i in sorted(range(len(tokens)), key=scores.__getitem__, reverse=True))
    cuts = (
        (x[:i], x[i:]) for x in ranked if x in pieces for i in range(min(len(x), 256) - 1, 0, -1)
    )
    merges = [pair for pair in cuts if pair[0] in pieces and pair[1] in pieces]
    has_prefix = metadata.get(_key("add_space_prefix"), True)
    prefix = [{"type": "Prepend", "prepend": _SPACE}] if has_prefix else []
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if has_prefix else []

    def replacing(old: str, new: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    steps = [replacing(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]
    unknown = tokens[types.index(_UNKNOWN)] if _UNKNOWN in types else None
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*prefix, replacing(" ", _SPACE)]},
        "model": {"merges": merges, "byte_fallback": True, "unk_token": unknown},
        "decoder": {"type": "Sequence", "decoders": steps},
    }


def _template(before: list[int], after: list[int], tokens: list[str]) -> dict[str, Any]:
    def around(sequence: str) -> list[Any]:
        first, last = (
            [{"SpecialToken": {"id": tokens[i], "type_id": 0}} for i in x] for x in (before, after)
        )
        return [*first, {"Sequence": {"id": sequence, "type_id": 0}}, *last]

    used = {tokens[i]: {"id": tokens[i], "ids": [i], "tokens": [tokens[i]]} for i in before + after}
    parts = {"single": around("A"), "pair": around("A") + around("B"), "special_tokens": used}
    return {"type": "TemplateProcessing", **parts}


def _ids(metadata: Settings, *roles: str) -> list[int]:
    count = len(metadata.get(_key("tokens"), []))
    found = (metadata.get(_key(f"{role}_token_id"), -1) for role in roles)
    return [i for i in found if i >= 0 and (i < count or not count)]


def special_ids(metadata: Settings) -> dict[str, Any]:
    """As a configuration has them. Any of several tokens may end an answer."""
    tokens = metadata.names(_key("tokens"))
    endings = _ids(metadata, "eos", "eot", "eom") + [
        tokens.index(x) for x in _ENDINGS if x in tokens
    ]
    endings = list(dict.fromkeys(endings))
    return {
        "bos_token_id": next(iter(_ids(metadata, "bos")), None),
        "pad_token_id": next(iter(_ids(metadata, "padding")), None),
        "eos_token_id": endings if len(endings) > 1 else next(iter(endings), None),
    }


def is_foreign(metadata: Settings) -> bool:
    """Whether the file has a tokenizer of another kind than ours."""
    return metadata.get(_key("model"), "none") not in (*_MODELS, "none", "no_vocab")


def to_files(metadata: Settings) -> dict[str, Any]:
    """The tokenizer's files by name, as JSON or text. A foreign one has none."""
    kind, tokens = metadata.get(_key("model"), ""), metadata.names(_key("tokens"))
    if kind not in _MODELS or not tokens:
        return {}
    types = _numbers(metadata, "token_type", len(tokens), _NORMAL)
    splitting = _splitting_named(metadata) if kind == "gpt2" else None
    parts = (
        _byte_level(metadata, splitting) if splitting else _sentencepiece(metadata, tokens, types)
    )
    parts["model"] |= {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}}
    whole = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    parts["added_tokens"] = [
        whole | {"id": i, "content": token, "special": kind != _USER_DEFINED}
        for i, (token, kind) in enumerate(zip(tokens, types, strict=True))
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token
    ]
    has_bos = metadata.get(_key("add_bos_token"), not splitting or splitting.is_llamas)
    before = _ids(metadata, "bos") if has_bos else []
    after = _ids(metadata, "eos") if metadata.get(_key("add_eos_token"), False) else []
    parts["post_processor"] = _template(before, after, tokens)
    named = {
        f"{ours}_token": tokens[i] for ours, role in _SPECIAL.items() for i in _ids(metadata, role)
    }
    files = {TOKENIZER: parts, SETTINGS: {"tokenizer_class": "PreTrainedTokenizerFast", **named}}
    template = metadata.get("tokenizer.chat_template", "")
    return {**files, TEMPLATE: template} if template else files


def _steps(part: Settings) -> Iterator[Settings]:
    """A normalizer, pre-tokenizer or post-processor, with any sequence laid flat."""
    if part.get("type", "") != "Sequence":
        yield from [part] if part else []
    for key in ("normalizers", "pretokenizers", "processors"):
        for step in part.get(key, list[Any]()):
            yield from _steps(Settings(step, part.where))


def _splitting_of(tokenizer: Settings) -> _Splitting:
    patterns, steps = [], list(_steps(tokenizer.section("pre_tokenizer")))
    for step in steps:
        match step.raw:
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(r"\p{N}")
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [_GPT2] if step.get("use_regex", True) else []
            case {"type": "Split", "pattern": {"Regex": pattern}}:
                patterns.append(pattern)
            case _:
                patterns.append(brief(step.raw))
    is_llamas = tokenizer.section("model").get("ignore_merges", False)
    fitting = [x for x in _SPLITTINGS if x.patterns == tuple(patterns)]
    if not fitting or steps[-1].raw["type"] != "ByteLevel":
        raise ValueError(
            f"{tokenizer.where} splits text in a way whose name in llama.cpp is not known here: "
            f"{brief(patterns)}."
        )
    return min(fitting, key=lambda x: x.is_llamas != is_llamas)


def _require_plain(tokenizer: Settings) -> None:
    """Refuse a step that changes the text, since a GGUF file has no way to state one.

    NFC is let through, as llama.cpp does for Qwen: it changes next to no text that people type.
    """
    model = tokenizer.section("model")
    if model.get("type", "BPE") != "BPE":
        raise model.refuse("type", "BPE, for a GGUF file")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.raw.get(key):
            raise model.refuse(key, "empty, for a GGUF file")
    has_bytes = model.get("byte_fallback", False)
    parts = ("normalizer", "pre_tokenizer") if has_bytes else ("normalizer",)
    for step in (x for part in parts for x in _steps(tokenizer.section(part))):
        match step.raw:
            case {"type": "NFC"}:
                pass
            case (
                {"type": "Metaspace", "replacement": "\u2581"}
                | {"type": "Prepend", "prepend": "\u2581"}
                | {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}
                | {"type": "Split", "pattern": {"String": " "}}  # Gemma's, when no space is left
            ) if has_bytes:
                pass
            case _:
                raise ValueError(
                    f"{step.where} has a step that llama.cpp lacks: {brief(step.raw)}."
                )


def _merges_of(model: Settings) -> list[list[str]]:
    pairs = [x.split(" ") if isinstance(x, str) else x for x in model.get("merges", list[Any]())]
    if not all(isinstance(x, list) and list(map(type, x)) == [str, str] for x in pairs):
        raise model.refuse("merges", "pairs of tokens")
    return pairs


def _has_prefix(tokenizer: Settings) -> bool:
    steps = (*_steps(tokenizer.section("normalizer")), *_steps(tokenizer.section("pre_tokenizer")))
    kinds = {(x.get("type", ""), x.get("prepend_scheme", "always")) for x in steps}
    return any(
        kind == "Prepend" or (kind == "Metaspace" and when != "never") for kind, when in kinds
    )


def _tokens_of(tokenizer: Settings, count: int) -> tuple[list[str], list[int]]:
    """Each token and its type. The rows of the embedding that have none get unused ones."""
    model, tokens, types = (
        tokenizer.section("model"),
        [f"[PAD{i}]" for i in range(count)],
        [_UNUSED] * count,
    )
    has_bytes = model.get("byte_fallback", False)
    typed = [
        (i, token, _BYTE if has_bytes and re.fullmatch("<0x[0-9A-F]{2}>", token) else _NORMAL)
        for token, i in model.section("vocab").raw.items()
    ]
    for added in (Settings(x, tokenizer.where) for x in tokenizer.get("added_tokens", list[Any]())):
        token = added.get("content", "")
        if not (
            has_bytes and set(token) == {_SPACE}
        ):  # Gemma lists these, but gets them by merging
            kind = _CONTROL if added.get("special", False) else _USER_DEFINED
            typed.append(
                (
                    added.get("id", -1),
                    token,
                    _UNKNOWN if token == model.raw.get("unk_token") else kind,
                )
            )
    for i, token, kind in typed:
        if type(i) is not int or i < 0 or (i >= count and kind in (_NORMAL, _BYTE)):
            raise ValueError(
                f"{tokenizer.where} has the id {brief(i)}, but the model has {count} tokens."
            )
        if i < count:  # one that stands for an image may have no row
            tokens[i], types[i] = token, kind
    return tokens, types


def _chat_template(folder: Path, settings: Settings) -> str | None:
    if (folder / TEMPLATE).is_file():
        return (folder / TEMPLATE).read_text("utf-8-sig")
    given = settings.raw.get("chat_template") or Settings.read(
        folder / "chat_template.json"
    ).raw.get("chat_template")
    for named in given if isinstance(given, list) else ():
        if Settings(named, settings.where).get("name", "") == "default":
            given = named.get("template")
    return given if isinstance(given, str) else None


def _special_keys(
    folder: Path, tokenizer: Settings, ids: Mapping[str, int], endings: list[int]
) -> dict[str, Any]:
    settings, keys = Settings.read(folder / SETTINGS), dict[str, Any]()
    named = Settings.read(folder / "special_tokens_map.json").raw | settings.raw
    for ours, role in _SPECIAL.items():
        token = named.get(f"{ours}_token")
        if (token := str(token.get("content") if isinstance(token, dict) else token)) in ids:
            keys[_key(f"{role}_token_id")] = ids[token]
    known = (i for i in dict.fromkeys([keys.get(_key("eos_token_id")), *endings]) if i is not None)
    for role, i in zip(("eos", "eot", "eom"), known, strict=False):
        keys[_key(f"{role}_token_id")] = i
    layouts = (
        step.get("single", list[Any]()) for step in _steps(tokenizer.section("post_processor"))
    )
    layout: list[Any] = next(filter(None, layouts), [{}])
    keys |= {
        _key(f"add_{x}_token"): "SpecialToken" in layout[i] for x, i in (("bos", 0), ("eos", -1))
    }
    template = _chat_template(folder, settings)
    return keys | {"tokenizer.chat_template": template} if template else keys


def from_files(folder: Path, count: int, endings: list[int]) -> dict[str, Any]:
    """The metadata for the folder's tokenizer, given a model of `count` tokens. None has none."""
    if not (tokenizer := Settings.read(folder / TOKENIZER)):
        if older := next(folder.glob("tokenizer.model"), None) or next(
            folder.glob("vocab.*"), None
        ):
            raise ValueError(
                f"{folder} has {older.name}, but a GGUF file is made from {TOKENIZER}. Load the "
                "tokenizer with transformers and save it again."
            )
        return {}
    _require_plain(tokenizer)
    model = tokenizer.section("model")
    (tokens, types), pairs = _tokens_of(tokenizer, count), _merges_of(model)
    keys: dict[str, Any] = {"tokens": tokens, "token_type": types}
    if model.get("byte_fallback", False):
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(pairs)))}
        keys["scores"] = [-float(ranks.get(token, len(pairs))) for token in tokens]
        keys |= {"model": "llama", "pre": "default", "add_space_prefix": _has_prefix(tokenizer)}
    else:
        keys |= {"model": "gpt2", "pre": _splitting_of(tokenizer).names.split()[0]}
        keys["merges"] = list(map(" ".join, pairs))
    ids, endings = (
        {token: i for i, token in enumerate(tokens)},
        [i for i in endings if 0 <= i < count],
    )
    return {_key(name): x for name, x in keys.items()} | _special_keys(
        folder, tokenizer, ids, endings
    )
