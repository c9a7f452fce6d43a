"""Our model for lm-evaluation-harness. It cuts and scores texts as the harness does for transformers."""

from collections.abc import Callable, Iterable, Sequence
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

TOKENS_BETWEEN_LOOKS = 32  # for a text at which generation is to stop
Progress = Callable[[Sequence[Any], str], Iterable[Any]]


class HarnessModel(TemplateLM):
    def __init__(
        self, model: CausalLM, tokenizer: Tokenizer, progress: Progress = lambda items, _: items
    ) -> None:
        super().__init__()
        self.model, self.text_tokenizer, self.progress = model, tokenizer, progress
        self.window = model.arch.context_length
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
            0 < len(continuation) <= self.window,
            f"an answer of this task has {len(continuation)} tokens, and the run scores 1 to {self.window}",
        )
        context = context or [self.eot_token_id]
        ids = torch.tensor([(context + continuation)[-self.window - 1 :]], device=self._device)
        hidden = self.model(ids[:, :-1], logits=False).hidden[0, -len(continuation) :]
        log_probs, wanted = self.model.project(hidden).log_softmax(-1), ids[0, -len(continuation) :]
        return float(log_probs.gather(1, wanted[:, None]).sum()), bool((log_probs.argmax(-1) == wanted).all())

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return [
            self._score(context, answer) for _, context, answer in self.progress(requests, "scoring answers")
        ]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        def total(text: str) -> float:
            windows = get_rolling_token_windows(self.tok_encode(text), self.eot_token_id, self.window, 1)
            return sum(self._score(*make_disjoint_window(window))[0] for window in windows)

        return [total(*request.args) for request in self.progress(requests, "scoring texts")]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        return [self._continue(*request.args) for request in self.progress(requests, "generating")]

    def _continue(self, text: str, asked: dict[str, Any]) -> str:
        settings: dict[str, Any] = dict(normalize_gen_kwargs(asked))
        stops, limit = [stop for stop in settings.pop("until") if stop], settings.pop("max_gen_toks")
        sampling: dict[str, Any] = {key: settings.pop(key, None) or None for key in ("top_k", "top_p")}
        temperature = settings.pop("temperature", 1.0) * settings.pop("do_sample")
        require(not settings, f"this task generates with {', '.join(settings)}, which we do not have")
        prompt, new = self.tok_encode(text) or [self.eot_token_id], []  # type: ignore[var-annotated]
        if limit < self.window:  # otherwise the window slides
            prompt = prompt[limit - self.window :]
        tokenizer, written = self.text_tokenizer, ""
        while len(new) < limit and not any(stop in written for stop in stops):
            count = min(TOKENS_BETWEEN_LOOKS, limit - len(new))
            (more,) = generate(
                self.model,
                [prompt + new],
                count,
                temperature=temperature,
                stop_id=tokenizer.eot_id,
                vocab_size=tokenizer.vocab_size,
                **sampling,
            )
            new += more
            written = tokenizer.decode(new)
            if len(more) < count:
                break
        return postprocess_generated_text(written, stops, None)
