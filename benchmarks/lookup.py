"""What the lookup table's size costs: training steps of the model of `characters`, taken in turns.

It measures CPU time. The tokens are random, so nearly each reads a row of its own, which is the worst case.

    python benchmarks/lookup.py
"""

import statistics
import time
from dataclasses import replace

import torch

from moe_lightning import CausalLM, LookupConfig
from moe_lightning.kernels.allocator import keep_freed_memory
from moe_lightning.training.fitting.setup import RunSetup
from moe_lightning.training.optim.building import build_optimizer
from moe_lightning.training.optim.gradients import clip_to_norm, gradient_norm
from moe_lightning.training.optim.rows import finish_table_gradient, use_sparse_gradient

ROWS = (None, 10_000, 1_000_000)
VOCABULARY = 1024
WARM_UP = 5
STEPS = 60


def stepper(config, rows):
    arch = replace(config.arch, vocab_size=VOCABULARY, lookup=rows and LookupConfig(rows))
    model = CausalLM(arch, seed=0)
    use_sparse_gradient(model, True)
    optimizer = build_optimizer(model, config.model.optim)

    def step(tokens):
        start = time.process_time()
        optimizer.zero_grad()
        model(tokens[:, :-1], targets=tokens[:, 1:]).loss.backward()
        finish_table_gradient(model, optimizer)
        gradients = [weight.grad for weight in model.parameters()]
        clip_to_norm(gradients, gradient_norm(gradients), 1.0)
        optimizer.step()
        return time.process_time() - start

    return step


def main():
    keep_freed_memory()
    config = RunSetup.from_argv(["--config", "characters"]).config
    steps = {rows: stepper(config, rows) for rows in ROWS}
    seconds = {rows: [] for rows in ROWS}
    for _ in range(WARM_UP + STEPS):
        tokens = torch.randint(VOCABULARY, (config.data.batch_size, config.arch.context_length + 1))
        for rows, step in steps.items():
            seconds[rows].append(step(tokens))
    medians = {rows: statistics.median(each[WARM_UP:]) for rows, each in seconds.items()}
    for rows, median in medians.items():
        name = f"{rows:,} rows" if rows else "no table"
        print(f"{name:>15}  {1000 * median:6.2f} ms a step  {median / medians[10_000]:.3f}")


if __name__ == "__main__":
    main()
