"""Loads a model of any family as transformers' own class. Its size is known before it is downloaded."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch

from moe_lightning.devices.cards import computes_fast
from moe_lightning.devices.memory import memory_limit, require_memory
from moe_lightning.errors import UserError
from moe_lightning.pretrained.files import ModelFiles, allow_empty_weights, model_class, own_code_only

if TYPE_CHECKING:
    from transformers import PreTrainedModel

CPU = torch.device("cpu")
DEQUANTIZABLE = ("mxfp4", "fp8")  # gpt-oss and DeepSeek-V3 are published in these


class ModelLoader:
    def __init__(self, source: str) -> None:
        self.files = ModelFiles(source)
        self.config = self.files.config()
        self.text_config = self.config.get_text_config()
        self.text_config.output_router_logits = False  # it would compute the balance loss
        quantization = getattr(self.config, "quantization_config", None)
        if quantization:
            method = quantization.get("quant_method")
            if method not in DEQUANTIZABLE:
                raise UserError(f"{source} is quantised with {method}. Name the model that it was made from")
            if method == "fp8" and find_spec("accelerate") is None:
                raise UserError(
                    f"{source} is stored in FP8, which transformers unpacks only with accelerate. "
                    "Install it with: pip install accelerate"
                )
            quantization["dequantize"] = True  # quantised experts are called in other ways
        allow_empty_weights()
        cls = model_class(self.config)
        try:
            with torch.device("meta"):
                self.skeleton = cls._from_config(self.config, **own_code_only(cls))
        except Exception as error:  # each family fails in its own way
            reason = " ".join(str(error).split())
            raise UserError(f"transformers cannot build {source}: {reason}. Check its config.json") from error
        self.parameters = sum(weight.numel() for weight in self.skeleton.parameters())

    def best_dtype(self, device: torch.device) -> torch.dtype:
        """The stored one, unless float32 is faster on `device` and takes at most half of its memory."""
        stored = self.config.dtype or self.text_config.dtype or torch.float32
        if stored not in (torch.bfloat16, torch.float16):
            return torch.float32
        limit = memory_limit(device)
        fits = limit is None or 4 * self.parameters <= limit.size / 2
        return torch.float32 if fits and not computes_fast(stored, device) else stored

    def load(self, device: torch.device, dtype: torch.dtype) -> "PreTrainedModel":
        what = f"{self.files.name}, in {str(dtype).removeprefix('torch.')},"
        size = self.parameters * dtype.itemsize
        require_memory(what, size, CPU, "Use a machine with more")
        require_memory(what, size, device, "Use the CPU as the device")
        return self.files.model(self.config, dtype, allow_unused=True).to(device).eval()
