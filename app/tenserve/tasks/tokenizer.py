"""Loads a folder's tokenizer."""

import os
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from tenserve.errors import SetupError
from tenserve.tasks.folder import Folder

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_FILES = ("tokenizer.json", "vocab.txt")


class TokenizerConfig(Struct, frozen=True):
    """The keys of `tokenizer_config.json` that encoders need."""

    model_max_length: float | None = None
    truncation_side: Literal["left", "right"] = "right"
    do_lower_case: bool = True
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True

    @classmethod
    def of(cls, folder: Folder) -> "TokenizerConfig":
        return folder.parse("tokenizer_config.json", cls)


def has_tokenizer(folder: Folder) -> bool:
    return any(map(folder.find, _FILES))


def special_tokens(folder: Folder) -> dict[str, str]:
    """The text of each special token that the folder names, by keys such as `eos_token`."""
    found = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, token in folder.parse(name, dict[str, Any]).items():
            text = token.get("content") if isinstance(token, dict) else token
            if key.endswith("_token") and isinstance(text, str):
                found[key] = text
    return found


def load_tokenizer(folder: Folder) -> "Tokenizer":
    """A tokenizer that neither pads nor truncates, and works on the calling thread alone."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    from tokenizers import Tokenizer

    name = next(filter(folder.find, _FILES), _FILES[0])
    text = folder.read_text(name)
    try:
        tokenizer = Tokenizer.from_str(text if name == _FILES[0] else _word_pieces(text, folder))
    except (SetupError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The library raises plain exceptions, and Rust's panics.
        raise SetupError(f"{name} is not a usable tokenizer: {error}") from None
    # Files keep whatever was set when they were saved, which is often below the model's limit.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _word_pieces(vocabulary: str, folder: Folder) -> str:
    """The `tokenizer.json` that a BERT's `vocab.txt` stands for."""
    from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

    config, special = TokenizerConfig.of(folder), special_tokens(folder)
    lines = vocabulary.removesuffix("\n").split("\n")
    roles = ("unk_token", "sep_token", "cls_token", "pad_token", "mask_token")
    options: dict[str, Any] = {role: special[role] for role in roles if role in special}
    tokenizer = BertWordPieceTokenizer(
        {line.removesuffix("\r"): index for index, line in enumerate(lines)},
        lowercase=config.do_lower_case,
        strip_accents=config.strip_accents,
        handle_chinese_chars=config.tokenize_chinese_chars,
        **options,
    )
    return str(tokenizer.to_str())
