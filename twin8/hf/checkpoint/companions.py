"""The files that travel with a model's weights: its tokenizer, processors and chat templates."""

import importlib
from pathlib import Path

from twin8.hf.checkpoint.source import Source

_NAMES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model"),
    *("spm.model", "spm_char.model", "source.spm", "target.spm", "tekken.json", "tiktoken.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "dict.txt", "prophetnet.tokenizer"),
    *("vocab-src.json", "vocab-tgt.json", "target_vocab.json", "entity_vocab.json", "emoji.json"),
    *("normalizer.json", "byte_maps.json", "word_shape.json", "word_pronunciation.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "chat_template.jinja", "chat_template.json"),
)
_NAMED_TEMPLATES = "additional_chat_templates"


def read(source: Source) -> dict[str, bytes]:
    return {name: path.read_bytes() for name in _candidates(source) if (path := source.file(name))}


def names_in(folder: Path) -> list[str]:
    """Those that a folder may have. A linked folder counts as one: its files belong elsewhere."""
    if (folder / _NAMED_TEMPLATES).is_symlink():
        return [*_NAMES, _NAMED_TEMPLATES]
    return _candidates(Source(folder))


def _candidates(source: Source) -> list[str]:
    if source.revision is None:
        listed = [path.name for path in (source.folder / _NAMED_TEMPLATES).glob("*.jinja")]
    else:
        hub = importlib.import_module("transformers.utils.hub")
        options = {"revision": source.revision, "local_files_only": False}
        listed = hub.list_repo_templates(source.name, **options)
    stems = (Path(name).name.removesuffix(".jinja") for name in listed)  # offline, it gives stems
    return [*_NAMES, *(f"{_NAMED_TEMPLATES}/{stem}.jinja" for stem in stems)]
