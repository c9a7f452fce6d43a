"""The LightningCLI of `fit`, which `describe`, `bench` and `compare` share."""

import dataclasses
import warnings
from collections.abc import Callable
from functools import reduce
from typing import Any

import yaml
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from moe_lightning.balancers.specs import describe_balancers, with_implied
from moe_lightning.class_paths import construct
from moe_lightning.commands import own_classes
from moe_lightning.commands.config import KEYS, Arguments, Layer, lookup, read_arguments
from moe_lightning.commands.merging import add_architecture, check_architecture, merge_layers
from moe_lightning.commands.parsing import Parser
from moe_lightning.config.optim import OptimConfig
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.sources.locations import locate_data
from moe_lightning.data.vocabulary import names_tokenizer
from moe_lightning.errors import SetupWarning, UserError, require
from moe_lightning.model.architecture import Architecture
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.loading import check_allowed
from moe_lightning.training.callbacks.checkpoints import CheckpointConfig
from moe_lightning.training.callbacks.dashboard import MonitorConfig
from moe_lightning.training.lightning.trainer import (
    TRAINER_DEFAULTS,
    check_built,
    check_trainer,
    trainer_overrides,
)
from moe_lightning.training.module import DEFAULT_BALANCERS, LanguageModelModule

OWN_FLAGS: dict[str, tuple[Any, str]] = {
    "run_dir": (
        str | None,
        "null: a new folder under runs/. A folder that holds this run or study: continue it.",
    ),
    "ckpt_path": (str | None, "Continue from this checkpoint, into run_dir or a new folder."),
    "init_from": (str | None, "Start from this run's architecture, tokenizer and weights."),
    "expert_parallel_size": (int | None, "Processes that share out a layer's experts. null: all."),
    "check_memory": (bool, "Refuse a run that cannot fit in memory. false: try anyway."),
    "allow": (list[str], "A class or module that init_from may import. Repeat the flag for several."),
}


class SettingsParser(Parser, LightningArgumentParser):
    pass


class Settings(LightningCLI):
    """A run's settings, checked. `values` holds them all as plain data, and `config` a verb's own flags.

    No data is read, and no module or Trainer made, until they are asked for: each needs the one before.
    """

    model_class: type[LanguageModelModule]
    datamodule_class: type[LightningDataModule]
    datamodule: LightningDataModule

    def __init__(
        self,
        arguments: Arguments,
        verb: str = "fit",
        description: str | None = None,
        add_flags: Callable[[Parser], None] | None = None,
    ) -> None:
        self.arguments, self._add_flags = arguments, add_flags
        self._given, self.init_from, self.twin_of = merge_layers(arguments)
        own_classes.check_optimizer_flags(arguments, self._given)
        module_class = own_classes.chosen_class(
            self._given, "model", LanguageModelModule, LanguageModelModule
        )
        data_class = own_classes.chosen_class(self._given, "data", LightningDataModule, CorpusDataModule)
        super().__init__(
            module_class,
            data_class,
            save_config_callback=None,
            # Our loaders share out their own data. Lightning must do that for any other.
            trainer_defaults=TRAINER_DEFAULTS
            | {"use_distributed_sampler": not issubclass(data_class, CorpusDataModule)},
            seed_everything_default=0,
            parser_class=SettingsParser,
            parser_kwargs={
                "prog": f"moe-lightning {verb}",
                "description": description,
                "usage": "%(prog)s --config C [--model=CLASS] [--data=CLASS] [--KEY=VALUE ...]",
            },
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def with_flags(self, *layers: Layer) -> "Settings":
        """These settings again, with more on top."""
        return Settings(reduce(Arguments.with_flags, layers, self.arguments), add_flags=self._add_flags)

    @property
    def name(self) -> str:
        """What a new run folder is called after."""
        if not self.arguments.files:
            return "run"
        first, _ = self.arguments.files[0]
        return first.absolute().parent.name if first.name == "config.yaml" else first.stem

    def add_core_arguments_to_parser(self, parser: SettingsParser) -> None:  # type: ignore[override]
        """In the order of --help, which has Lightning's own last."""
        if self._add_flags is not None:
            self._add_flags(parser)
        for name, (kind, text) in OWN_FLAGS.items():
            parser.add_argument(
                f"--{name}", type=kind, default={"allow": [], "check_memory": True}.get(name), help=text
            )
        add_architecture(parser)
        skipped = {"arch", "seed"}  # the seed is seed_everything
        parser.add_class_arguments(
            self.model_class, "model", skip=skipped, instantiate=False, fail_untyped=False
        )
        parser.add_lightning_class_args(self.datamodule_class, "data")
        parser.add_class_arguments(CheckpointConfig, "checkpoint")
        parser.add_class_arguments(MonitorConfig, "monitor")
        parser.add_optimizer_args()
        parser.add_lr_scheduler_args()
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{key}": value for key, value in self.trainer_defaults.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        given, classes = self._given, {}
        for section, cls in (("model", self.model_class), ("data", self.datamodule_class)):
            given[section].pop("class_path", None)
            if cls not in (LanguageModelModule, CorpusDataModule):
                classes[section] = {"class_path": lookup(self.arguments.combined(), f"{section}.class_path")}
        if "data" in classes:
            names = own_classes.parameter_names(self.datamodule_class)
            for key in own_classes.settings_for_other_class(self.arguments, "data", names):
                del given["data"][key]
        # These bypass jsonargparse, which would import and build whatever has a class_path.
        self.arch = check_architecture(given["model"].pop("arch", {}))
        require(
            not (
                self.arch.moe
                and self.arch.moe.router.class_path == "ReLURouter"
                and self.arguments.flagged("model.arch.moe.router.score")
            ),
            "--model.arch.moe.router.score would do nothing, since ReLURouter has its own. Leave it out",
        )
        model = {"arch": self.arch.to_dict()} | self._balancers(given["model"].pop("balancers", None) or {})
        prints = [word.partition("=")[2] for word in self.arguments.rest if word.startswith("--print_config")]
        words = [word for word in self.arguments.rest if not word.startswith("--print_config")]
        self.config = parser.parse_args(words, namespace=parser.parse_object(given))

        dumped = yaml.safe_load(parser.dump(self.config, skip_unset=False))
        self.values: Layer = {key: dumped.get(key) for key in KEYS}
        self.values["model"] = {**classes.get("model", {}), **model, **self.values["model"], **model}
        data = self.values["data"] or {}
        is_ours = issubclass(self.datamodule_class, CorpusDataModule)
        self.values["data"] = classes.get("data", {}) | (locate_data(data) if is_ours else data)
        if prints:
            print_config(self.values, prints[-1])
            parser.exit()
        seed = self.values["seed_everything"]
        if isinstance(seed, bool) or not 0 <= seed < 2**32:
            raise UserError(f"seed_everything must be a number from 0 to 2**32 - 1, not {seed}")

    def _balancers(self, specs: Any) -> Layer:
        require(isinstance(specs, dict), "model.balancers must hold `key: value` settings")
        cls = self.model_class
        if cls is not LanguageModelModule and "balancers" not in own_classes.parameter_names(cls):
            require(specs == DEFAULT_BALANCERS, f"{cls.__name__} takes no balancers. Give it **kwargs")
            return {}
        return {"balancers": describe_balancers(with_implied(specs, self.arch.moe))}

    def instantiate_classes(self) -> None:
        check_trainer(self.values["trainer"])
        try:
            self.config_init = self.parser.instantiate(self.config)
        except (ValueError, MisconfigurationException, ImportError) as error:
            cause: BaseException | None = error  # jsonargparse wraps what a constructor raises
            while cause is not None and not isinstance(cause, UserError):
                cause = cause.__cause__ or cause.__context__
            raise cause or UserError(" ".join(str(error).split())) from None
        self.datamodule = self.config_init.data
        self.optim = OptimConfig.from_dict(self.values["model"].get("optim", {}))
        named = {lookup(layer, "model.arch.moe.router.class_path") for layer in self.arguments.layers}
        if self.init_from is not None and self.arch.moe and self.arch.moe.router.class_path not in named:
            check_allowed(self.arch, self.values["allow"])

    def open_data(self, start: Checkpoint | None = None) -> Architecture:
        """Read the data, with the tokenizer of `start` if there is one. Returns the architecture for it."""
        data = self.datamodule
        if isinstance(data, CorpusDataModule):
            tokenizer = start.open_tokenizer() if start and start.tokenizer else None
            data.bind(
                context_length=self.arch.context_length,
                seed=self.values["seed_everything"],
                tokenizer=tokenizer,
            )
        if isinstance(data, CorpusDataModule) or self.arch.vocab_size is None:
            data.prepare_data()
            data.setup("fit")
        if (tokenizer := getattr(data, "text_tokenizer", None)) is not None:
            return self.arch_for(tokenizer.vocab_size)
        require(
            self.arch.vocab_size, f"{type(data).__name__} has no text_tokenizer. Set --model.arch.vocab_size"
        )
        return self.arch

    def check_tokenizer_flag(self, start: Checkpoint) -> None:
        """The weights mean nothing with other tokens."""
        data = self.datamodule
        if not isinstance(data, CorpusDataModule) or start.tokenizer is None:
            return
        flagged = [key for key in ("tokenizer", "bpe_vocab_size") if self.arguments.flagged(f"data.{key}")]
        if flagged and not names_tokenizer(data, start.open_tokenizer()):
            raise UserError(
                f"--data.{flagged[0]} cannot apply, since init_from brings the tokenizer that its weights "
                "were trained with. Leave it out"
            )

    def arch_for(self, vocab_size: int) -> Architecture:
        """The architecture for a tokenizer of this size. A larger vocab_size is padding."""
        stated, flagged = self.arch.vocab_size, self.arguments.flagged
        if stated is not None and stated >= vocab_size:
            return self.arch
        if stated is not None:
            require(
                (flagged("data.source") or flagged("data.tokenizer"))
                and not flagged("model.arch.vocab_size"),
                f"model.arch.vocab_size is {stated}, but the tokenizer has {vocab_size} tokens. "
                "Set it to null",
            )
            message = f"model.arch.vocab_size grows from {stated} to {vocab_size} for this data"
            warnings.warn(message, SetupWarning, stacklevel=2)
        return dataclasses.replace(self.arch, vocab_size=vocab_size)

    def values_for(self, arch: Architecture) -> Layer:
        return {**self.values, "model": {**self.values["model"], "arch": arch.to_dict()}}

    def build_module(self, arch: Architecture) -> LanguageModelModule:
        arguments = dict(self.config_init.model.items(nested=False)) if "model" in self.config_init else {}
        arguments["arch"] = arch
        if "optim" in arguments:
            arguments["optim"] = self.optim
        if "balancers" in arguments:
            arguments["balancers"] = self.values["model"]["balancers"]
        module = construct(self.model_class, init_args=arguments)
        if self.values["optimizer"] or self.values["lr_scheduler"]:
            own_classes.replace_optimizers(module, self.values["optimizer"], self.values["lr_scheduler"])
        return module

    def build_trainer(self, **changes: Any) -> Trainer:
        values = {**self.values, "trainer": self.values["trainer"] | changes}
        overrides = trainer_overrides(values, self.config_init.trainer.callbacks)
        if self.config_init.trainer.logger in (None, True):  # the run folder's comes once there is a folder
            overrides["logger"] = False
        try:
            trainer = self.instantiate_trainer(**overrides)
        except (MisconfigurationException, ValueError, ImportError, RuntimeError) as error:
            raise UserError(f"trainer: {' '.join(str(error).split())}") from None
        check_built(trainer, self.arch)
        return trainer


def print_config(values: Layer, options: str) -> None:
    def without(config: Layer, defaults: Any) -> Layer:
        kept = {}
        for key, value in config.items():
            default = defaults.get(key, ...) if isinstance(defaults, dict) else ...
            if isinstance(value, dict) and value and key not in ("balancers", "source"):
                value = without(value, default) or ...
            if value not in (..., default) and not (value is None and "skip_null" in options):
                kept[key] = value
        return kept

    defaults = Settings(Arguments()).values if "skip_default" in options else {}
    print(yaml.safe_dump(without(values, defaults), sort_keys=False, allow_unicode=True), end="")


def read_settings(
    argv: list[str],
    verb: str = "fit",
    description: str | None = None,
    add_flags: Callable[[Parser], None] | None = None,
) -> Settings:
    return Settings(read_arguments(argv), verb, description, add_flags)
