"""Our model for lm-evaluation-harness. It cuts and scores texts as the harness does for transformers."""

from dataclasses import dataclass
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.errors import UserError, require
from moe_lightning.model.generation import generate
from moe_lightning.model.transformer import CausalLM
from moe_lightning.progress import Progress, no_progress

TOKENS_BETWEEN_CHECKS = 32  # generation looks for a task's stop texts after every so many tokens


@dataclass(frozen=True)
class Generation:
    """How a task wants its answers written."""

    stops: list[str]
    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None

    @classmethod
    def from_task(cls, asked: dict[str, Any]) -> "Generation":
        settings: dict[str, Any] = dict(normalize_gen_kwargs(asked))
        temperature = settings.pop("temperature", 1.0)
        generation = cls(
            stops=[stop for stop in settings.pop("until") if stop],
            max_tokens=settings.pop("max_gen_toks"),
            temperature=temperature if settings.pop("do_sample") else 0.0,
            top_k=settings.pop("top_k", None) or None,  # to the harness, 0 means no limit
            top_p=settings.pop("top_p", None) or None,
        )
        require(not settings, f"this task generates with {', '.join(settings)}, which we do not have")
        return generation


class HarnessModel(TemplateLM):
    def __init__(self, model: CausalLM, tokenizer: Tokenizer, progress: Progress = no_progress) -> None:
        super().__init__()
        self.model = model
        self.text_tokenizer = tokenizer
        self.progress = progress
        self.context_length = model.arch.context_length
        self._device = model.head_weight.device

    @property
    def eot_token_id(self) -> int:
        if self.text_tokenizer.eot_id is None:
            raise UserError(
                "this task starts texts from an end-of-text token, and the run's tokenizer has none"
            )
        return self.text_tokenizer.eot_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.text_tokenizer.encode(string)

    @torch.no_grad()
    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        """The continuation's log-probability, and whether it is the greedy one."""
        require(
            0 < len(continuation) <= self.context_length,
            f"an answer of this task has {len(continuation)} tokens, "
            f"and the run can score from 1 to {self.context_length}",
        )
        context = context or [self.eot_token_id]
        ids = torch.tensor([(context + continuation)[-self.context_length - 1 :]], device=self._device)
        hidden = self.model(ids[:, :-1], logits=False).hidden[0, -len(continuation) :]
        log_probs = self.model.project(hidden).log_softmax(-1)  # [continuation, vocab]
        targets = ids[0, -len(continuation) :]
        total = float(log_probs.gather(1, targets[:, None]).sum())
        is_greedy = bool((log_probs.argmax(-1) == targets).all())
        return total, is_greedy

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return [
            self._score(context, answer) for _, context, answer in self.progress(requests, "scoring answers")
        ]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        def total(text: str) -> float:
            windows = get_rolling_token_windows(
                self.tok_encode(text), self.eot_token_id, self.context_length, 1
            )
            return sum(self._score(*make_disjoint_window(window))[0] for window in windows)

        return [total(*request.args) for request in self.progress(requests, "scoring texts")]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        return [self._continue(*request.args) for request in self.progress(requests, "generating")]

    def _continue(self, text: str, asked: dict[str, Any]) -> str:
        generation = Generation.from_task(asked)
        tokenizer = self.text_tokenizer
        prompt = self.tok_encode(text) or [self.eot_token_id]
        room_for_prompt = self.context_length - generation.max_tokens
        if room_for_prompt > 0:  # otherwise the window slides
            prompt = prompt[-room_for_prompt:]
        new_ids: list[int] = []
        written = ""
        while len(new_ids) < generation.max_tokens:
            count = min(TOKENS_BETWEEN_CHECKS, generation.max_tokens - len(new_ids))
            (more,) = generate(
                self.model,
                [prompt + new_ids],
                count,
                temperature=generation.temperature,
                top_k=generation.top_k,
                top_p=generation.top_p,
                stop_id=tokenizer.eot_id,
                vocab_size=tokenizer.vocab_size,
            )
            new_ids += more
            written = tokenizer.decode(new_ids)
            has_ended = len(more) < count
            if has_ended or any(stop in written for stop in generation.stops):
                break
        return postprocess_generated_text(written, generation.stops, None)
