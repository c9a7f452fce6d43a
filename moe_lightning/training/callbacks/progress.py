"""A progress bar in optimiser steps; plain lines where the output is not a terminal."""

from typing import Any

from lightning.pytorch import Callback, Trainer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from moe_lightning.training.module import LanguageModelModule

PLAIN_LINES = 10


class StepProgress(Callback):
    def __init__(self) -> None:
        self.printed = 0

    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        status = TextColumn("{task.description}", markup=False)
        self.bar = Progress(
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            status,
            TimeRemainingColumn(elapsed_when_finished=True),
            refresh_per_second=2,
        )
        self.step = trainer.global_step
        self.steps = trainer.estimated_stepping_batches
        self.task = self.bar.add_task("", total=self.steps, completed=trainer.global_step)
        before = module.run_state.val_loss_before
        if before is not None and self.step == 0:
            self._print(trainer, f"val  {before:.3f}")
        if self.bar.console.is_terminal:
            self.bar.start()

    def on_train_batch_end(
        self, trainer: Trainer, module: LanguageModelModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step == self.step:
            return
        step = trainer.global_step
        last = self.steps
        self.step = step
        if self.bar.live.is_started:
            self._show(trainer, module)
        elif module.step_state.report is not None and module.step_state.report.step != step:
            return
        elif step in (1, last) or step - self.printed >= last / PLAIN_LINES:
            self.printed = 0 if step == 1 else step
            self._print(trainer, self._status(module))

    def on_validation_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit" or not module.run_state.validation:
            return
        if self.bar.live.is_started:
            self._show(trainer, module)
        else:
            self._print(trainer, f"val  {module.run_state.validation['val_loss']:.3f}")

    def _print(self, trainer: Trainer, status: str) -> None:
        last = self.steps
        print(f"step {trainer.global_step:>{len(str(last))}}/{last}  {status}", flush=True)

    def _status(self, module: LanguageModelModule) -> str:
        clock = module.run_state.clock
        report = module.step_state.report
        loss = f"loss {report.scalars['train/loss']:.3f}  " if report else ""
        return f"{loss}{clock.tokens / clock.seconds:,.0f} tokens/s"

    def _show(self, trainer: Trainer, module: LanguageModelModule) -> None:
        status = self._status(module)
        if module.run_state.validation:
            status += f"  val {module.run_state.validation['val_loss']:.3f}"
        self.bar.update(self.task, completed=trainer.global_step, description=status)

    def on_train_end(self, *_: Any) -> None:
        if hasattr(self, "bar") and self.bar.live.is_started:
            self.bar.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
