"""The other side of the contest: a Mixtral that transformers' Trainer trains, and the score of both sides."""

import math
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from moe_lightning import CorpusDataModule

IMPLEMENTATIONS = ("grouped_mm", "eager")  # batched_mm copies an expert's weights for each token
HEAD_WIDTH = 32
UNTIMED_STEPS = 3  # these allocate memory and load torch's operators
MOST_TIMED_STEPS = 1000

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Shape:
    """All that decides how long a step takes. As in the published Mixtral, a token takes 2 of 8 experts."""

    width: int
    layers: int
    expert_hidden: int
    rows: int
    context: int

    def __str__(self) -> str:
        return f"size {self.width},{self.layers},{self.expert_hidden}, batch {self.rows},{self.context}"


@dataclass(frozen=True)
class Trained:
    model: torch.nn.Module
    step_ends: list[float]  # seconds since training began


class Stopwatch(transformers.TrainerCallback):
    """Notes when each step ends. It stops the Trainer once it has timed steady steps for `limit` seconds."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.step_ends: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.step_ends.append(time.perf_counter() - self.start)
        steady = self.step_ends[UNTIMED_STEPS - 1 :]
        if len(steady) > 1 and steady[-1] - steady[0] >= self.limit:
            control.should_training_stop = True


def build_mixtral(shape: Shape, vocab_size: int, implementation: str) -> torch.nn.Module:
    heads = max(1, shape.width // HEAD_WIDTH)
    config = transformers.MixtralConfig(
        vocab_size=vocab_size,
        hidden_size=shape.width,
        num_hidden_layers=shape.layers,
        intermediate_size=shape.expert_hidden,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        num_local_experts=8,
        num_experts_per_tok=2,
        max_position_embeddings=shape.context,
        rope_parameters={"rope_type": "default", "rope_theta": 10_000.0},  # its default is for 32k tokens
        initializer_range=0.05,  # with its default of 0.02, so narrow a model learns late and unevenly
        use_cache=False,
        experts_implementation=implementation,
    )
    return transformers.MixtralForCausalLM(config)


def training_rows(data: CorpusDataModule, shape: Shape, steps: int, seed: int) -> list[Batch]:
    """Windows of our training text. They are read beforehand, so the Trainer is not timed for that."""
    own = replace(data, batch_size=shape.rows)
    own.bind(context_length=shape.context, seed=seed)
    own.setup("fit")
    assert own.data_sha256 == data.data_sha256
    assert own.text_tokenizer.to_dict() == data.text_tokenizer.to_dict()
    rows = []
    for batch in islice(own.train_dataloader(), steps):
        for inputs, targets in zip(batch["input_ids"], batch["targets"], strict=True):
            # Without `labels` the model computes no loss. `shift_labels` then takes their place.
            rows.append({"input_ids": inputs, "labels": targets, "shift_labels": targets})
    return rows


def train(
    data: CorpusDataModule,
    shape: Shape,
    implementation: str,
    rate: float,
    steps: int,
    seed: int,
    limit: float = math.inf,
) -> Trained:
    """A whole schedule of fused AdamW, with nothing logged, saved or validated on the way."""
    transformers.set_seed(seed)
    model = build_mixtral(shape, data.text_tokenizer.vocab_size, implementation)
    stopwatch = Stopwatch(limit)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            output_dir=scratch,
            use_cpu=True,
            seed=seed,
            max_steps=steps,
            per_device_train_batch_size=shape.rows,
            optim="adamw_torch_fused",
            learning_rate=rate,
            adam_beta2=0.99,
            lr_scheduler_type="linear",
            warmup_steps=math.ceil(0.05 * steps),
            remove_unused_columns=False,
            logging_strategy="no",
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = training_rows(data, shape, steps, seed)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[stopwatch])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return Trained(model.eval(), stopwatch.step_ends)


def step_seconds(data: CorpusDataModule, shape: Shape, implementation: str, seconds: float) -> float:
    """The mean time of a step, over a run of about `seconds`."""
    trained = train(data, shape, implementation, rate=3e-3, steps=MOST_TIMED_STEPS, seed=0, limit=seconds)
    steady = trained.step_ends[UNTIMED_STEPS - 1 :]
    return (steady[-1] - steady[0]) / (len(steady) - 1)


@torch.no_grad()
def bits_per_byte(model: Callable[[Tensor], Any], context: int, held_out: Iterable[Batch]) -> float:
    """Scores every target of the held-out batches. A model with a shorter context reads a row in pieces."""
    nats = 0.0
    size = 0
    for batch in held_out:
        pieces = zip(batch["input_ids"].split(context, 1), batch["targets"].split(context, 1), strict=True)
        for inputs, targets in pieces:
            logits = model(inputs.contiguous()).logits  # [rows, context, vocabulary]
            nats += F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum").item()
        size += int(batch["bytes"].sum())
    return nats / math.log(2) / size
