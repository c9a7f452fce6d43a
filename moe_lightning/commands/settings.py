"""The settings of a run, read by LightningCLI. `fit`, `describe`, `bench` and `compare` share them."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import yaml
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from moe_lightning.balancers.specs import complete_spec
from moe_lightning.commands.layering import locate, lookup, read_config, split_arguments
from moe_lightning.commands.merging import add_architecture, check_architecture, merge_layers
from moe_lightning.commands.parsing import Parser
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.errors import SetupWarning, UserError
from moe_lightning.model.architecture import Architecture
from moe_lightning.runs.loading import check_allowed
from moe_lightning.training.dashboard import MonitorConfig
from moe_lightning.training.keeper import CheckpointConfig
from moe_lightning.training.module import LanguageModelModule
from moe_lightning.training.optim import OptimConfig
from moe_lightning.training.trainer import TRAINER_DEFAULTS, check_trainer

KEYS = (
    "seed_everything",
    "run_dir",
    "init_from",
    "allow",
    "model",
    "data",
    "checkpoint",
    "monitor",
    "expert_parallel_size",
    "trainer",
)


class SettingsParser(Parser, LightningArgumentParser):
    def add_lightning_class_args(
        self, lightning_class: Any, nested_key: str, *args: Any, **kwargs: Any
    ) -> list[str]:
        if nested_key != "model":
            return super().add_lightning_class_args(lightning_class, nested_key, *args, **kwargs)
        added = self.add_class_arguments(lightning_class, "model", skip={"arch"}, instantiate=False)
        add_architecture(self)
        return added


class Settings(LightningCLI):
    """Parsed and checked, with no data read, no weights allocated and no Trainer made yet.

    `values` is the complete config as plain data; `model` and `datamodule` are built from it.
    """

    model: LanguageModelModule
    datamodule: CorpusDataModule

    def __init__(
        self, argv: list[str], verb: str, description: str | None, extend: Callable[[Any], Any] | None
    ) -> None:
        self.arguments = split_arguments(argv)
        self._extend = extend
        super().__init__(
            LanguageModelModule,
            CorpusDataModule,
            save_config_callback=None,
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_class=SettingsParser,
            parser_kwargs={
                "prog": f"moe-lightning {verb}",
                "description": description,
                "usage": "%(prog)s --config C [--KEY=VALUE ...]",
            },
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    @property
    def name(self) -> str:
        """What a new run folder is called after."""
        if not self.arguments.files:
            return "run"
        first = self.arguments.files[0]
        return first.absolute().parent.name if first.name == "config.yaml" else first.stem

    @property
    def arch(self) -> Architecture:
        return self.model.arch

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_default_arguments_to_parser(parser)
        if self._extend is not None:  # here, so that --help lists a verb's own flags first
            self._extend(parser)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--run_dir",
            type=str | None,
            help="null: a new folder under runs/. A folder that holds this run or study: continue it.",
        )
        parser.add_argument(
            "--init_from", type=str | None, help="Start from this run's architecture, tokenizer and weights."
        )
        parser.add_argument(
            "--expert_parallel_size",
            type=int | None,
            help="Processes that share out a layer's experts. null: all.",
        )
        parser.add_argument(
            "--allow", action="append", default=[], help="A class or module that init_from may import."
        )
        parser.add_class_arguments(CheckpointConfig, "checkpoint")
        parser.add_class_arguments(MonitorConfig, "monitor")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        merged, self.derived_twin = merge_layers(self.arguments)
        flags_set_data = any(
            word.startswith(("--data.source", "--data.tokenizer")) for word in self.arguments.rest
        )
        flags_set_vocabulary = any(lookup(flag, "model.arch.vocab_size") for flag in self.arguments.flags)
        self._vocabulary_is_for_other_data = flags_set_data and not flags_set_vocabulary
        model = merged.setdefault("model", {})
        if not isinstance(model, dict) or not isinstance(model.get("balancers") or {}, dict):
            raise UserError("model and model.balancers must each hold `key: value` settings")
        # Both bypass jsonargparse, which would import and build whatever has a class_path.
        arch, specs = check_architecture(model.pop("arch", {})), model.pop("balancers", None) or {}
        balancers = {
            name: complete_spec(name, spec) for name, spec in specs.items() if spec is not None and arch.moe
        }
        merged["model"]["balancers"] = None
        rest = [word for word in self.arguments.rest if not word.startswith("--print_config")]
        self.config = parser.parse_args(rest, namespace=parser.parse_object(merged))

        dumped = yaml.safe_load(parser.dump(self.config, skip_unset=False))
        self.values: dict[str, Any] = {key: dumped[key] for key in KEYS}
        self.values["model"] |= {"arch": arch.to_dict(), "balancers": balancers}
        self.values["model"] = {"arch": None, **self.values["model"]}
        for key in ("source", "val_source", "tokenizer"):
            self.values["data"][key] = locate(self.values["data"][key])
        if rest != self.arguments.rest:
            print(yaml.safe_dump(self.values, sort_keys=False, allow_unicode=True), end="")
            parser.exit()
        seed = self.values["seed_everything"]
        if isinstance(seed, bool) or not 0 <= seed < 2**32:
            raise UserError(f"seed_everything must be a number from 0 to 2**32 - 1, not {seed}")

    def instantiate_classes(self) -> None:
        check_trainer(self.values["trainer"])
        model = self.values["model"]
        try:
            self.config_init = self.parser.instantiate(self.config)
        except ValueError as error:  # jsonargparse wraps what a constructor raises
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, UserError):
                cause = cause.__cause__ or cause.__context__
            raise cause or UserError(" ".join(str(error).split())) from None
        optim = OptimConfig(**{**model["optim"], "betas": tuple(model["optim"]["betas"])})
        self.model = LanguageModelModule(
            **{**model, "arch": Architecture.from_dict(model["arch"]), "optim": optim}
        )
        self.datamodule = self.config_init.data
        if self.values["init_from"] is not None and not self._names_router():
            check_allowed(self.arch, self.values["allow"])

    def _names_router(self) -> bool:
        layers = [*map(read_config, self.arguments.files), *self.arguments.flags]
        named = {lookup(layer, "model.arch.moe.router.class_path") for layer in layers}
        return self.arch.moe is not None and self.arch.moe.router.class_path in named

    def set_vocabulary(self, size: int) -> None:
        """Fit the architecture to a tokenizer of `size` tokens. A larger vocab_size is padding."""
        stated = self.arch.vocab_size
        if stated is not None and stated >= size:
            return
        if stated is not None and not self._vocabulary_is_for_other_data:
            raise UserError(
                f"model.arch.vocab_size is {stated}, but the tokenizer has {size} tokens. Set it to null"
            )
        if stated is not None:
            warnings.warn(
                f"model.arch.vocab_size grows from {stated} to {size} for this data",
                SetupWarning,
                stacklevel=2,
            )
        self.model.arch = dataclasses.replace(self.arch, vocab_size=size)
        self.values["model"]["arch"]["vocab_size"] = size


def read_settings(
    argv: list[str],
    verb: str = "fit",
    description: str | None = None,
    extend: Callable[[Any], Any] | None = None,
) -> Settings:
    """`extend(parser)` adds a verb's own flags, whose values are then in `settings.config`."""
    return Settings(argv, verb, description, extend)
