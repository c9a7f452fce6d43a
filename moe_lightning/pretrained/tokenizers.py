"""A model's tokenizer and generation settings, from transformers' files and back into them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moe_lightning.data.tokenize.chat_format import answer_stop_ids
from moe_lightning.data.tokenize.loading import (
    CONFIG_FILE,
    TOKENIZER_FILE,
    auto_tokenizer,
    load_tokenizer,
    require_same_ids,
)
from moe_lightning.data.tokenize.tokenizers import (
    ByteTokenizer,
    Publication,
    PublishedTokenizer,
    Tokenizer,
    as_id_list,
    to_transformers_tokenizer,
)
from moe_lightning.errors import UserError
from moe_lightning.pretrained.files import ModelFiles

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

CURE = "Set --tokenizer to a tokenizer.json, to a folder or a Hub name that has one, or to byte"
CONFIG_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# With these, transformers reads and writes a text as our own tokenizers do.
OUR_OPTIONS = {"padding_side": "left", "split_special_tokens": True, "clean_up_tokenization_spaces": False}


def import_tokenizer(files: ModelFiles, name: str | None, config: "PreTrainedConfig") -> Tokenizer:
    """The tokenizer that `name` gives, or else the model's own, with the model's generation settings."""
    tokenizer: Tokenizer
    if name == "byte":
        tokenizer = ByteTokenizer(eot=config.vocab_size > 256)
    else:
        loaded = load_tokenizer(name or _own_tokenizer(files), CURE)
        config_ids = {key: getattr(config, key, None) for key in CONFIG_IDS}
        generation = files.generation_settings(config)
        publication = loaded.publication if isinstance(loaded, PublishedTokenizer) else Publication()
        publication = replace(publication, config_ids=config_ids, generation=generation)
        tokenizer = PublishedTokenizer(loaded.definition, loaded.eot_id, publication)
    if tokenizer.vocab_size > config.vocab_size:
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens, but the model only {config.vocab_size:,}. "
            "Name the model's own with --tokenizer"
        )
    return tokenizer


def _own_tokenizer(files: ModelFiles) -> str | Path:
    if files.find(CONFIG_FILE) is not None:
        return files.name
    path = files.find(TOKENIZER_FILE)
    if path is None:
        raise UserError(f"{files.name} has no {TOKENIZER_FILE}. {CURE}")
    return path


class TokenizerExport:
    """What an export says of tokens. An imported model gets back what it came with."""

    def __init__(self, tokenizer: Tokenizer, context_length: int) -> None:
        self.tokenizer = tokenizer
        if isinstance(tokenizer, PublishedTokenizer):
            publication = tokenizer.publication
        else:
            publication = Publication(options=dict(OUR_OPTIONS))
        self.is_imported = publication.generation is not None
        if not self.is_imported:
            publication = replace(
                publication, options=publication.options | {"model_max_length": context_length}
            )
        self.publication = publication
        self.theirs = to_transformers_tokenizer(tokenizer, publication)
        if not self.is_imported and self.theirs.pad_token is None:
            self.theirs.pad_token = self.theirs.eos_token

    def config_ids(self) -> dict[str, Any]:
        if self.publication.config_ids is not None:
            return {key: self.publication.config_ids.get(key) for key in CONFIG_IDS}
        # A pad_token_id in the config would keep transformers from training that token's embedding.
        return {"bos_token_id": self.theirs.bos_token_id, "eos_token_id": self.tokenizer.eot_id}

    def generation_settings(self, vocab_size: int, was_trained: bool) -> dict[str, Any]:
        """`vocab_size` is the model's. Training here teaches a model to end a text with our stop tokens."""
        settings = dict(self.publication.generation or {})
        if not self.is_imported:
            settings = {"bos_token_id": self.theirs.bos_token_id, "pad_token_id": self.theirs.pad_token_id}
            if vocab_size > self.tokenizer.vocab_size:
                settings["suppress_tokens"] = list(range(self.tokenizer.vocab_size, vocab_size))
        declared = as_id_list(settings.get("eos_token_id"))
        stop_ids = answer_stop_ids(self.tokenizer) if was_trained or not declared else declared
        if set(stop_ids) != set(declared):
            settings["eos_token_id"] = stop_ids[0] if len(stop_ids) == 1 else stop_ids
        return settings

    def save(self, folder: Path) -> None:
        """Into a folder that has the model's config, since that has a say in how the tokenizer is loaded."""
        self.theirs.save_pretrained(folder)
        # transformers 4 knows only the older of these names, and transformers 5 reads both.
        config = json.loads((folder / CONFIG_FILE).read_bytes())
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
        write_json(folder / CONFIG_FILE, config)
        require_same_ids(self.tokenizer, auto_tokenizer(str(folder)), "the export")


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")
