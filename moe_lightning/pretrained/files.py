"""The files of a transformers model, in a folder or on the Hub. Only JSON and safetensors are read."""

import json
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moe_lightning.errors import UserError, warn
from moe_lightning.extras import import_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
GENERATION = "generation_config.json"
CHECK_WHOLE = "Check that it is a whole causal language model, with its own config.json"


@dataclass(frozen=True)
class StoredTensor:
    """Stands for the slice of an open file, which transformers reads by `[...]` when it needs the tensor.

    The file is opened anew each time. If it stayed open, its pages would stay in memory beside their copies.
    """

    path: Path
    name: str
    dtype: torch.dtype | None  # None: as stored

    def get_dtype(self) -> str:
        with safe_open(self.path, "pt") as file:
            return file.get_slice(self.name).get_dtype()

    def __getitem__(self, _: object) -> Tensor:
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(self.name).to(dtype=self.dtype, copy=True)


def allow_empty_weights() -> None:
    """Some families express having no shared experts by a width of 0, which torch warns of."""
    warnings.filterwarnings("ignore", "Initializing zero-element tensors")


def model_class(config: "PreTrainedConfig") -> type["PreTrainedModel"]:
    """The class to build. A model that also takes images is built whole, so that all its weights load."""
    transformers = import_transformers()
    for classes in (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    ):
        if type(config) in classes:
            return classes[type(config)]
    raise UserError(f"a {config.model_type} model is not a causal language model. Name one that is")


def own_code_only(cls: type["PreTrainedModel"]) -> dict[str, Any]:
    """Arguments that choose transformers' own kernels. A config could name one on the Hub, which is code."""
    return {
        "attn_implementation": "sdpa" if cls._supports_sdpa else "eager",
        "experts_implementation": "eager",
    }


class ModelFiles:
    """A file of the Hub is downloaded when first needed, so a refused model's weights never are."""

    def __init__(self, source: str | Path) -> None:
        self.name = str(source)
        self.folder = Path(source).expanduser()
        if self.folder.is_file():
            raise UserError(f"{source} is a file. Name the folder that holds config.json and the weights")

    def find(self, name: str) -> Path | None:
        if self.folder.is_dir():
            path = self.folder / name
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.name, name))
        except Exception as error:  # the Hub's client and its HTTP library each have their own types
            # Offline, a file that is not in the cache may just be one that the model does not have.
            if isinstance(error, errors.EntryNotFoundError) and name != "config.json":
                return None
            raise UserError(
                f"{self.name} is not a folder, and the Hub gave no {name} for it ({type(error).__name__}). "
                "Check the name, the network, and for a gated model `hf auth login`"
            ) from error

    def bytes_to_download(self, parameters: int) -> int:
        """A lower bound: two bytes a parameter, unless a download has been made or begun."""
        if self.folder.is_dir():
            return 0
        cached = (try_to_load_from_cache(self.name, name) for name in (WEIGHTS, INDEX))
        if any(isinstance(path, str) for path in cached):
            return 0
        return 2 * parameters

    def model_type(self) -> object:
        return self._read_json("config.json").get("model_type")

    def config(self) -> "PreTrainedConfig":
        transformers = import_transformers()
        model_type = self.model_type()
        if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
            raise UserError(
                f"transformers {transformers.__version__} has no model_type {model_type!r}, and code that "
                f"comes with {self.name} is never run. A later transformers may have it"
            )
        cls = transformers.CONFIG_MAPPING[model_type]
        try:
            return cls.from_dict(cls._decode_special_floats(self._read_json("config.json")))
        except Exception as error:  # its validators raise types from several libraries
            reason = " ".join(str(error).split())
            raise UserError(f"config.json in {self.name} is not valid: {reason}. Mend it") from error

    def generation_settings(self, config: "PreTrainedConfig") -> dict[str, Any]:
        """Those of generation_config.json, or else those that transformers takes from the config."""
        if self.find(GENERATION) is None:
            settings = import_transformers().GenerationConfig.from_model_config(config).to_diff_dict()
        else:
            settings = self._read_json(GENERATION)
        ends = settings.get("eos_token_id")
        if not all(isinstance(end, int | None) for end in (ends if isinstance(ends, list) else [ends])):
            raise UserError(f"eos_token_id in the {GENERATION} of {self.name} must be token ids. Mend it")
        return settings

    def model(
        self, config: "PreTrainedConfig", dtype: torch.dtype = torch.float32, allow_unused: bool = False
    ) -> "PreTrainedModel":
        """The model with its weights. With `allow_unused`, a weight that it has no use for is only warned of.

        transformers is given the tensors and not the folder, from which it would load adapters too.
        """
        allow_empty_weights()
        cls: Any = model_class(config)
        # A family keeps some weights in float32 whatever `dtype` is, and unpacks quantised ones itself.
        as_stored = dtype != torch.float32 or getattr(config, "quantization_config", None)
        try:
            model, report = cls.from_pretrained(
                None,
                config=config,
                state_dict=self._tensors(None if as_stored else dtype),
                dtype=dtype,
                **own_code_only(cls),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except (RuntimeError, ImportError) as error:  # such as uneven experts, or a lack of memory
            reason = str(error).partition(". ")[0]
            raise UserError(f"transformers cannot load {self.name}: {reason}. {CHECK_WHOLE}") from error
        self._check_weights(report, allow_unused)
        return model

    def _check_weights(self, report: dict[str, Any], allow_unused: bool) -> None:
        """`report` is the loading info of `from_pretrained`."""
        if report["missing_keys"]:
            raise UserError(self._describe_fault("lacks", report["missing_keys"]))
        if report["mismatched_keys"]:
            names = [name for name, *_ in report["mismatched_keys"]]
            raise UserError(self._describe_fault("has the wrong shape for", names))
        if report["unexpected_keys"]:
            message = self._describe_fault("has no place in its config for", report["unexpected_keys"])
            if not allow_unused:
                raise UserError(message)
            warn(message)

    def _describe_fault(self, fault: str, names: Collection[str]) -> str:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        return f"{self.name} {fault} the weight {min(names)}{more}. {CHECK_WHOLE}"

    def _tensors(self, dtype: torch.dtype | None) -> dict[str, StoredTensor]:
        files = [WEIGHTS]
        if self.find(WEIGHTS) is None and self.find(INDEX) is not None:
            weight_map = self._read_json(INDEX).get("weight_map", {})
            files = sorted(set(weight_map.values()))
        tensors: dict[str, StoredTensor] = {}
        for name in files:
            path = self.find(name)
            if path is None:
                cure = "Copy it again"
                if name == WEIGHTS:
                    cure = "Other formats are not read: write it with save_pretrained"
                raise UserError(f"{self.name} has no {name}. {cure}")
            try:
                with safe_open(path, "pt") as file:
                    keys = file.keys()
            except SafetensorError as error:
                raise UserError(f"{path} is damaged or not safetensors ({error}). Copy it again") from error
            tensors |= {key: StoredTensor(path, key, dtype) for key in keys}
        return tensors

    def _read_json(self, name: str) -> dict[str, Any]:
        path = self.find(name)
        if path is None:
            raise UserError(f"{self.name} has no {name}. Name a folder that save_pretrained wrote")
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is not a JSON object ({error}). Mend it, or copy it again") from error
