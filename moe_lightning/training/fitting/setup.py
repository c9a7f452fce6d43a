"""From what the user gave to a checked config, and on to the DataModule, the module and the Trainer."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer

from moe_lightning.class_paths import construct
from moe_lightning.config.arguments import Arguments
from moe_lightning.config.cli import RunCLI
from moe_lightning.config.layers import Layer, lookup
from moe_lightning.config.parser import Parser
from moe_lightning.config.run_config import RunConfig
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.errors import UserError, require, warn
from moe_lightning.model.architecture import Architecture
from moe_lightning.runs.command_line import read_arguments
from moe_lightning.runs.loading import check_allowed
from moe_lightning.runs.quickstart import with_quickstart
from moe_lightning.runs.record import RunRecord
from moe_lightning.runs.start import (
    check_source_is_named,
    continued_record,
    open_start,
    tokenizer_of_start,
    with_kept_settings,
    with_rates_of_start,
    with_split_of_start,
)
from moe_lightning.training.fitting.optimizers import replace_optimizers
from moe_lightning.training.fitting.trainer import check_built, trainer_overrides
from moe_lightning.training.module import LanguageModelModule
from moe_lightning.training.run_state import record_of

AddFlags = Callable[[Parser], None]


class RunSetup:
    """`config` holds the run's settings, and `flags` those that `add_flags` declares for a verb.

    No data is read, and no module or Trainer built, until they are asked for.
    """

    def __init__(
        self,
        arguments: Arguments,
        verb: str = "fit",
        description: str | None = None,
        add_flags: AddFlags | None = None,
    ) -> None:
        self.start = open_start(arguments)  # the checkpoint of init_from
        arguments = with_rates_of_start(with_kept_settings(arguments), self.start)
        arguments = with_split_of_start(arguments, self.start)
        self.arguments = arguments
        start_arch = self.start.arch if self.start else None
        self._add_flags = add_flags
        self._cli = RunCLI(arguments, LanguageModelModule, start_arch, verb, description, add_flags)
        self.config = self._cli.run_config
        self.flags = self._cli.config
        self.twin_of = self._cli.twin_of  # the MoE, if `moe=null` has made this its dense twin
        self.datamodule = self._cli.datamodule
        self.budget_seconds: float | None = None  # if that has decided the number of steps
        self._check_classes_of_start()

    @classmethod
    def from_argv(
        cls,
        argv: list[str],
        verb: str = "fit",
        description: str | None = None,
        add_flags: AddFlags | None = None,
    ) -> "RunSetup":
        """What the words leave out has the classes' defaults, also where they name no config."""
        return cls(read_arguments(argv, verb=verb), verb, description, add_flags)

    @classmethod
    def for_training(
        cls,
        arguments: Arguments,
        verb: str = "fit",
        description: str | None = None,
        add_flags: AddFlags | None = None,
    ) -> "RunSetup":
        """As `fit` takes the arguments: if they name no config, it starts from the quickstart."""
        return cls(with_quickstart(arguments, continued_record), verb, description, add_flags)

    @classmethod
    def from_config(cls, config: RunConfig, command: str | None = None) -> "RunSetup":
        return cls(Arguments(files=[(Path("run.yaml"), config.to_dict())], command=command))

    def with_flags(self, *layers: Layer) -> "RunSetup":
        """These settings again, with more on top."""
        arguments = self.arguments
        for layer in layers:
            arguments = arguments.with_flags(layer)
        return RunSetup(arguments, add_flags=self._add_flags)

    def _check_classes_of_start(self) -> None:
        """A class that only the checkpoint names is imported only if `allow` names it too."""
        if self.start is None:
            return
        named = {name for layer in self.arguments.layers for name in _texts_in(lookup(layer, "model.arch"))}
        check_allowed(self.config.arch, [*self.config.allow, *(named & self.config.arch.own_classes.keys())])

    def open_data(self) -> Architecture:
        """Read the data, with the tokenizer of `init_from` if any. Returns the architecture for it."""
        data = self.datamodule
        arch = self.config.arch
        if isinstance(data, CorpusDataModule):
            check_source_is_named(self.arguments, self.start)
            tokenizer = tokenizer_of_start(self.start, self.arguments, data.data_settings)
            data.bind(
                context_length=arch.context_length, seed=self.config.seed_everything, tokenizer=tokenizer
            )
        if isinstance(data, CorpusDataModule) or arch.vocab_size is None:
            data.prepare_data()
            data.setup("fit")
        tokenizer = getattr(data, "text_tokenizer", None)
        if tokenizer is not None:
            return self.arch_for(tokenizer.vocab_size)
        require(arch.vocab_size, f"{type(data).__name__} has no text_tokenizer. Set --model.arch.vocab_size")
        return arch

    def arch_for(self, vocab_size: int) -> Architecture:
        """The architecture for a tokenizer of this size. A larger model.arch.vocab_size is padding."""
        arch = self.config.arch
        if arch.vocab_size is None:
            return replace(arch, vocab_size=vocab_size)
        if arch.vocab_size >= vocab_size:
            return arch
        flagged = self.arguments.flagged
        is_other_data = flagged("data.source") or flagged("data.tokenizer")
        require(
            is_other_data and not flagged("model.arch.vocab_size"),
            f"model.arch.vocab_size is {arch.vocab_size}, but the tokenizer has {vocab_size} tokens. "
            "Set it to null",
        )
        warn(f"model.arch.vocab_size grows from {arch.vocab_size} to {vocab_size} for this data")
        return replace(arch, vocab_size=vocab_size)

    def build_module(self, arch: Architecture) -> LanguageModelModule:
        config = self.config.with_arch(arch)
        arguments = config.model.arguments()
        if config.module_class is not None:  # it may take only some of ours, and objects of its own
            built = self._cli.config_init.get("model") or {}
            arguments = {
                name: arguments[name] if name in arguments else built[name]
                for name in config.module_class.arguments
            }
        module = construct(self._cli.model_class, init_args=arguments)
        assert isinstance(module, LanguageModelModule)
        if config.optimizer or config.lr_scheduler:
            replace_optimizers(module, config.optimizer, config.lr_scheduler)
        return module

    def build_trainer(self, **changes: Any) -> Trainer:
        """`changes` replace settings that decide the devices, such as `accelerator`."""
        config = self.config.with_trainer(**changes)
        if config.trainer.precision is None:  # a null in a config file must not undo what a run keeps
            config = config.with_trainer(precision=lookup(self.arguments.kept, "trainer.precision"))
        built = self._cli.config_init.trainer
        overrides = trainer_overrides(config, built.callbacks, built.plugins)
        try:
            trainer = self._cli.instantiate_trainer(**overrides)
        except (MisconfigurationException, ValueError, ImportError, RuntimeError) as error:
            raise UserError(f"trainer: {' '.join(str(error).split())}") from None
        check_built(trainer, self.config.arch)
        return trainer

    def describe(self, arch: Architecture, trainer: Trainer) -> RunRecord:
        """The record with which this run would begin. Call `open_data` first."""
        config = self.config.with_arch(arch).with_trainer(precision=trainer.precision)
        if config.ckpt_path is not None:
            config = replace(config, ckpt_path=absolute(config.ckpt_path))
        if config.init_from is not None:
            config = replace(config, init_from=absolute(config.init_from))
        tokenizer = getattr(self.datamodule, "text_tokenizer", None)
        record = record_of(config, tokenizer, self.datamodule, trainer)
        origin = self.start.as_origin("init_from") if self.start else None
        return replace(
            record, command=self.arguments.command, origin=origin, budget_seconds=self.budget_seconds
        )


def _texts_in(settings: object) -> Iterator[str]:
    if isinstance(settings, str):
        yield settings
    elif isinstance(settings, dict):
        for value in settings.values():
            yield from _texts_in(value)


def absolute(path: str | Path) -> str:
    return str(Path(path).expanduser().absolute())
