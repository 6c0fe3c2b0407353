"""Writing a transformers folder that versions 4 and 5 load, and that others' converters read."""

from pathlib import Path
from typing import Any

from halfstep.recipes.common.hugging_face import HfModel
from halfstep.runtime.system import files

_TOKENIZER = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_ALSO_FOR_VERSION_4 = ("Whisper", "Wav2Vec2")
_ABOUT_THIS_MACHINE = ("is_local", "local_files_only", "name_or_path")
_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "additional_special_tokens")


def write_model(hf_model: HfModel, folder: Path) -> None:
    """Write the weights and their config."""
    hf_model.save_pretrained(folder)
    if hf_model.config.model_type == "whisper":
        # Older versions of whisper.cpp's converter size the decoder by this.
        longest = hf_model.config.max_target_positions
        config = files.read_json(folder / "config.json")
        _write_json(folder / "config.json", config | {"max_length": longest})


def write_processor(processor: Any, folder: Path) -> None:
    """Write the feature extractor and the tokenizer.

    The processor's own ``save_pretrained`` nests the former in a file that version 4 misreads. So
    that is left to write only the families that need version 5, with their chat templates.
    """
    if not type(processor.tokenizer).__name__.startswith(_ALSO_FOR_VERSION_4):
        processor.save_pretrained(folder)
        settings = files.read_json(folder / _TOKENIZER_CONFIG)
        _write_json(folder / _TOKENIZER_CONFIG, _without_this_machine(settings))
        return
    processor_class = {"processor_class": type(processor).__name__}
    processor.feature_extractor.save_pretrained(folder)
    path = folder / "preprocessor_config.json"
    _write_json(path, files.read_json(path) | processor_class)

    processor.tokenizer.save_pretrained(folder)
    settings = _without_this_machine(files.read_json(folder / _TOKENIZER_CONFIG)) | processor_class
    _respell_special_tokens(settings, processor.tokenizer.get_vocab())
    if (folder / _TOKENIZER).exists():
        settings["added_tokens_decoder"] = _write_bpe_files(folder)
        roles = {role: settings[role] for role in _TOKEN_ROLES if settings.get(role)}
        _write_json(folder / "special_tokens_map.json", roles)
        spellings = getattr(processor.tokenizer, "english_spelling_normalizer", None)
        if spellings:
            _write_json(folder / "normalizer.json", spellings)
    _write_json(folder / _TOKENIZER_CONFIG, settings)


def _without_this_machine(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _ABOUT_THIS_MACHINE}


def _respell_special_tokens(settings: dict[str, Any], vocabulary: dict[str, int]) -> None:
    """Give the list of special tokens the name that both versions know."""
    if not isinstance(settings.get("extra_special_tokens"), list):
        return
    # Version 4 takes the ids after the last of these for timestamps.
    in_order = sorted(settings.pop("extra_special_tokens"), key=vocabulary.__getitem__)
    settings["additional_special_tokens"] = in_order


def _write_bpe_files(folder: Path) -> dict[str, Any]:
    """Write what ``tokenizer.json`` holds as the files before it did, and give the added tokens."""
    tokenizer = files.read_json(folder / _TOKENIZER)
    bpe = tokenizer["model"]
    # Before 0.20, the package tokenizers reads a merge only as one string.
    bpe["merges"] = [each if isinstance(each, str) else " ".join(each) for each in bpe["merges"]]
    _write_json(folder / _TOKENIZER, tokenizer)
    _write_json(folder / "vocab.json", bpe["vocab"])
    merges = "".join(f"{line}\n" for line in ["#version: 0.2", *bpe["merges"]])
    (folder / "merges.txt").write_bytes(merges.encode())

    added = {token.pop("id"): token for token in tokenizer["added_tokens"]}
    ids = {token["content"]: number for number, token in added.items()}
    _write_json(
        folder / "added_tokens.json", {text: ids[text] for text in ids if text not in bpe["vocab"]}
    )
    return {str(number): token for number, token in added.items()}


def _write_json(path: Path, value: Any) -> None:
    path.write_bytes(files.json_bytes(value))
