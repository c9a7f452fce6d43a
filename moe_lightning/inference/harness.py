"""Our model for lm-evaluation-harness. It cuts and scores texts as the harness does for transformers."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import has_bos_prefix, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from moe_lightning.data.tokenize.tokenizers import CharTokenizer, PublishedTokenizer, Tokenizer
from moe_lightning.errors import UserError, require
from moe_lightning.inference.alterations import Alterations
from moe_lightning.model.generation import generate, until_stop
from moe_lightning.model.transformer import CausalLM
from moe_lightning.progress import Progress, no_progress

TOKENS_BETWEEN_CHECKS = 32  # generation looks for a task's stop texts after every so many tokens
# A character that the model cannot write costs as much as a blind guess among all of Unicode. If it cost
# nothing, an answer would gain by holding it.
UNKNOWN_LOG_PROB = -math.log(sys.maxunicode + 1)
# A model's generation settings that change what transformers writes, each with the value that does not.
NOT_COMPUTED = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
}


@dataclass(frozen=True)
class Generation:
    """How a task wants its answers written."""

    stops: list[str]
    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None

    @classmethod
    def from_task(cls, asked: dict[str, Any], of_model: dict[str, Any]) -> "Generation":
        """`of_model` are an imported model's generation settings, which hold where the task is silent."""
        settings: dict[str, Any] = dict(normalize_gen_kwargs(asked))
        temperature = settings.pop("temperature", 1.0)
        generation = cls(
            stops=[stop for stop in settings.pop("until") if stop],
            max_tokens=settings.pop("max_gen_toks"),
            temperature=temperature if settings.pop("do_sample") else 0.0,
            top_k=settings.pop("top_k", of_model.get("top_k")) or None,  # to the harness, 0 means no limit
            top_p=settings.pop("top_p", of_model.get("top_p")) or None,
        )
        require(not settings, f"this task generates with {', '.join(settings)}, which we do not have")
        for name, neutral in NOT_COMPUTED.items():
            require(
                of_model.get(name) in (None, neutral),
                f"this model generates with {name}, which we do not have. Export it, and run lm-eval on that",
            )
        return generation


class HarnessModel(TemplateLM):
    """With `masks_documents`, a text does not attend to the end-of-text token before it, as in training."""

    def __init__(
        self,
        model: CausalLM,
        tokenizer: Tokenizer,
        masks_documents: bool = False,
        progress: Progress = no_progress,
    ) -> None:
        super().__init__()
        self.model = model
        self.text_tokenizer = tokenizer
        self.masks_documents = masks_documents and not tokenizer.start_ids
        self.progress = progress
        self.context_length = model.arch.context_length
        self.alterations = Alterations(self.context_length)
        self._device = model.head_weight.device
        self._theirs = None
        self._generation_settings = {}
        if isinstance(tokenizer, PublishedTokenizer):
            self._theirs = tokenizer.in_transformers
            self._generation_settings = tokenizer.publication.generation or {}

    @property
    def eot_token_id(self) -> int:
        if self.text_tokenizer.eot_id is None:
            raise UserError(
                "this task starts texts from an end-of-text token, and the run's tokenizer has none"
            )
        return self.text_tokenizer.eot_id

    @property
    def prefix_token_id(self) -> int:
        if self._theirs is None or self._theirs.bos_token_id is None:
            return self.eot_token_id
        return self._theirs.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """A character that the model never saw is given as `~id` of its stand-in, a negative number."""
        if isinstance(self.text_tokenizer, CharTokenizer):
            ids, is_unknown = self.text_tokenizer.encode_with_stand_ins(string)
            pairs = zip(ids.tolist(), is_unknown, strict=True)
            return [~token if unknown else token for token, unknown in pairs]
        if self._theirs is None:
            return self.text_tokenizer.encode(string)
        if add_special_tokens is None:
            add_special_tokens = not has_bos_prefix(string, self._theirs.bos_token or self._theirs.eos_token)
        return self._theirs.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def _fitted(self, tokens: list[int], room: int) -> list[int]:
        """The ids of the last `room` tokens of a request. What that and the stand-ins alter is counted."""
        self.alterations.requests += 1
        self.alterations.cut_requests += len(tokens) > room
        self.alterations.unknown_characters += sum(token < 0 for token in tokens[-room:])
        return [max(token, ~token) for token in tokens[-room:]]

    @torch.no_grad()
    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        """The continuation's log-probability, and whether it is the greedy one."""
        require(
            0 < len(continuation) <= self.context_length,
            f"an answer of this task has {len(continuation)} tokens, "
            f"and the run can score from 1 to {self.context_length}",
        )
        tokens = self._fitted((context or [self.prefix_token_id]) + continuation, self.context_length + 1)
        ids = torch.tensor([tokens], device=self._device)
        inputs = ids[:, :-1]
        document_ids = None
        if self.masks_documents and tokens[0] == self.text_tokenizer.eot_id:
            document_ids = torch.ones_like(inputs)
            document_ids[:, 0] = 0
        hidden = self.model(inputs, document_ids=document_ids, logits=False).hidden[0, -len(continuation) :]
        log_probs = self.model.project(hidden).log_softmax(-1)  # [continuation, vocab]
        targets = ids[0, -len(continuation) :]
        is_known = torch.tensor(continuation, device=self._device) >= 0
        of_targets = torch.where(is_known, log_probs.gather(1, targets[:, None])[:, 0], UNKNOWN_LOG_PROB)
        is_greedy = is_known & (log_probs.argmax(-1) == targets)
        return float(of_targets.sum()), bool(is_greedy.all())

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return [
            self._score(context, answer) for _, context, answer in self.progress(requests, "scoring answers")
        ]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        def total(text: str) -> float:
            windows = get_rolling_token_windows(
                self.tok_encode(text), self.prefix_token_id, self.context_length, 1
            )
            return sum(self._score(*make_disjoint_window(window))[0] for window in windows)

        return [total(*request.args) for request in self.progress(requests, "scoring texts")]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        return [self._continue(*request.args) for request in self.progress(requests, "generating")]

    def _continue(self, text: str, asked: dict[str, Any]) -> str:
        generation = Generation.from_task(asked, self._generation_settings)
        tokenizer = self.text_tokenizer
        room = self.context_length - generation.max_tokens
        if room <= 0:  # then the window slides
            room = self.context_length
        prompt = self._fitted(self.tok_encode(text) or [self.prefix_token_id], room)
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
            # The model's other stop tokens are part of what transformers writes, unless they are special.
            before_stop = len(until_stop(more, tokenizer.stop_ids))
            new_ids += more[: before_stop + 1]
            written = self._decode(new_ids)
            has_ended = before_stop < count
            if has_ended or any(stop in written for stop in generation.stops):
                break
        return postprocess_generated_text(written, generation.stops, None)

    def _decode(self, ids: list[int]) -> str:
        if self._theirs is None:
            return self.text_tokenizer.decode(ids)
        return str(self._theirs.decode(ids, skip_special_tokens=True))
