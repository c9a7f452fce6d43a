"""The LightningCLI of `fit`, which every verb that takes a config shares."""

from collections.abc import Callable
from typing import Any, ClassVar

import yaml
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from moe_lightning.balancers.specs import describe_balancers, with_implied
from moe_lightning.class_paths import find_class
from moe_lightning.config.arguments import Arguments
from moe_lightning.config.callbacks import CheckpointConfig, MonitorConfig
from moe_lightning.config.implied import add_architecture, check_architecture, last_to_set, merge_layers
from moe_lightning.config.layers import CLASS_SETTINGS, Layer, is_set, merged
from moe_lightning.config.model import DEFAULT_BALANCERS
from moe_lightning.config.parser import Parser, parameter_names
from moe_lightning.config.run_config import SECTIONS, TOP_LEVEL_KEYS, RunConfig, without_defaults
from moe_lightning.config.trainer import TrainerConfig
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.locations import locate_data
from moe_lightning.errors import UserError, require
from moe_lightning.model.architecture import Architecture

SCHEDULE_SETTINGS = ("schedule", "warmup_steps", "warmup_fraction", "decay_fraction", "final_lr_fraction")
MOST_PARSERS_KEPT = 16


class RunParser(Parser, LightningArgumentParser):
    pass


class RunCLI(LightningCLI):
    """Checks a command line, and gives `run_config`. It reads no data, and builds no module or Trainer.

    `config` is Lightning's namespace, which also holds the flags that `add_flags` declares for a verb.
    `module_base` is the stock module, of which `--model` may name a subclass.
    """

    model_class: type[LightningModule]
    datamodule_class: type[LightningDataModule]
    run_config: RunConfig
    _parsers: ClassVar[dict[tuple[Any, ...], LightningArgumentParser]] = {}

    def __init__(
        self,
        arguments: Arguments,
        module_base: type[LightningModule],
        start_arch: Architecture | None = None,
        verb: str = "fit",
        description: str | None = None,
        add_flags: Callable[[Parser], None] | None = None,
    ) -> None:
        self.arguments = arguments
        self._module_base = module_base
        self._add_flags = add_flags
        self._given, self.twin_of = merge_layers(arguments, start_arch)
        self._check_optimizer_flags()
        self._class_paths: dict[str, str] = {}  # by section, where the class is the user's own
        module_class = self._take_class("model", module_base, module_base)
        data_class = self._take_class("data", LightningDataModule, CorpusDataModule)
        trainer_defaults = TrainerConfig().to_dict()
        del trainer_defaults["callbacks"]  # Lightning would add this default to the user's callbacks
        trainer_defaults["use_distributed_sampler"] = not issubclass(data_class, CorpusDataModule)
        super().__init__(
            module_class,
            data_class,
            save_config_callback=None,
            trainer_defaults=trainer_defaults,
            seed_everything_default=RunConfig.seed_everything,
            parser_class=RunParser,
            parser_kwargs={
                "prog": f"moe-lightning {verb}",
                "description": description,
                "usage": "%(prog)s [--config C] [--model=CLASS] [--data=CLASS] [--KEY=VALUE ...]",
            },
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def _take_class(self, section: str, base: type, stock: type) -> type:
        """The class that `section` names. Its name is taken out, since jsonargparse gets its arguments."""
        given = self._given.setdefault(section, {})
        require(isinstance(given, dict), f"{section} must hold `key: value` settings")
        class_path = str(given.pop("class_path", None) or stock.__name__)
        cls: type = find_class(class_path, base, {stock.__name__: stock})
        if cls is not stock:
            self._class_paths[section] = class_path
        return cls

    def _check_optimizer_flags(self) -> None:
        for key in self.arguments.flagged("model.optim") or {}:
            useless = f"--model.optim.{key} would do nothing, since"
            require(not self._given.get("optimizer"), f"{useless} --optimizer takes its place. Drop one")
            require(
                not (self._given.get("lr_scheduler") and key in SCHEDULE_SETTINGS),
                f"{useless} --lr_scheduler takes its place. Drop one",
            )

    def setup_parser(self, add_subcommands: bool, main_kwargs: dict[str, Any], subparser_kwargs: Any) -> None:
        """A parser is slow to build, and a study reads the settings of every arm. So it is used again."""
        key = (self.model_class, self.datamodule_class, self._add_flags, *main_kwargs.values())
        if key in self._parsers:
            self.parser = self._parsers[key]
            return
        super().setup_parser(add_subcommands, main_kwargs, subparser_kwargs)
        if len(self._parsers) >= MOST_PARSERS_KEPT:
            self._parsers.clear()
        self._parsers[key] = self.parser

    def add_core_arguments_to_parser(self, parser: RunParser) -> None:  # type: ignore[override]
        """In the order of --help, which has Lightning's own last."""
        if self._add_flags is not None:
            self._add_flags(parser)
        declared_below = {"seed_everything", *SECTIONS, *CLASS_SETTINGS}
        parser.add_class_arguments(RunConfig, skip=set(declared_below), as_group=False, instantiate=False)
        add_architecture(parser)
        parser.add_class_arguments(
            self.model_class,
            "model",
            skip={"arch", "seed"},  # the seed is seed_everything
            instantiate=False,
            fail_untyped=False,
        )
        parser.add_lightning_class_args(self.datamodule_class, "data")
        parser.add_class_arguments(CheckpointConfig, "checkpoint", instantiate=False)
        parser.add_class_arguments(MonitorConfig, "monitor", instantiate=False)
        parser.add_optimizer_args()
        parser.add_lr_scheduler_args()
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{key}": value for key, value in self.trainer_defaults.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        if "data" in self._class_paths:
            self._drop_settings_of_the_stock_data()
        is_inherited = not any(is_set(layer, "model.optim") for layer in self.arguments.layers)
        if is_inherited and "optim" not in parameter_names(self.model_class):  # from init_from
            self._given["model"].pop("optim", None)
        # These two bypass jsonargparse, which would import and build whatever has a class_path.
        arch = check_architecture(self._given["model"].pop("arch", {}))
        self._check_router_flags(arch)
        balancers = self._balancers(self._given["model"].pop("balancers", None) or {}, arch)

        print_flags = [word for word in self.arguments.rest if word.startswith("--print_config")]
        words = [word for word in self.arguments.rest if word not in print_flags]
        self.config = parser.parse_object(self._given)
        if words:
            self.config = parser.parse_args(words, namespace=self.config)
        self.run_config = self._typed_config(parser, arch, balancers)
        if print_flags:
            self._print_config(options=print_flags[-1].partition("=")[2])
            parser.exit()

    def _drop_settings_of_the_stock_data(self) -> None:
        """Config files may have set data settings before the user's class was named. As in any
        LightningCLI, those that it does not take go with the class that they were meant for."""
        layers = self.arguments.layers
        first_kept = min(last_to_set(layers, "data.class_path"), len(self.arguments.files))
        before = merged(layers[:first_kept]).get("data") or {}
        before |= self.arguments.kept.get("data", {})
        since = merged(layers[first_kept:]).get("data") or {}
        taken = parameter_names(self.datamodule_class)
        for key in before:
            if key not in taken and key not in since:
                self._given["data"].pop(key, None)

    def _check_router_flags(self, arch: Architecture) -> None:
        if arch.moe is not None and arch.moe.router.class_path == "ReLURouter":
            require(
                not self.arguments.flagged("model.arch.moe.router.score"),
                "--model.arch.moe.router.score would do nothing, since ReLURouter has its own. Leave it out",
            )

    def _balancers(self, specs: Any, arch: Architecture) -> Layer | None:
        """The balancers that act, with all their arguments. None if the module's class takes none."""
        require(isinstance(specs, dict), "model.balancers must hold `key: value` settings")
        if "model" in self._class_paths and "balancers" not in parameter_names(self.model_class):
            name = self.model_class.__name__
            require(specs == DEFAULT_BALANCERS, f"{name} takes no balancers. Give it **kwargs")
            return None
        return describe_balancers(with_implied(specs, arch))

    def _typed_config(
        self, parser: LightningArgumentParser, arch: Architecture, balancers: Layer | None
    ) -> RunConfig:
        # Only jsonargparse knows how to write the arguments of a callback or of the user's class as data.
        plain = yaml.safe_load(parser.dump(self.config, skip_unset=False))
        values = {key: plain.get(key) for key in TOP_LEVEL_KEYS}
        values["model"]["arch"] = arch.to_dict()
        if balancers is not None:
            values["model"]["balancers"] = balancers
        values["data"] = values["data"] or {}
        if issubclass(self.datamodule_class, CorpusDataModule):
            values["data"] = locate_data(values["data"])
        for section, class_path in self._class_paths.items():
            values[section]["class_path"] = class_path
        return RunConfig.from_dict(values)

    def _print_config(self, options: str) -> None:
        values = self.run_config.to_dict()
        if "skip_default" in options:
            defaults = RunCLI(Arguments(), self._module_base).run_config
            values = without_defaults(values, defaults.to_dict())
        if "skip_null" in options:
            values = _without_nulls(values)
        print(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), end="")

    def instantiate_classes(self) -> None:
        """Build the DataModule, and the objects that the Trainer's and the module's arguments name."""
        self.run_config.trainer.check()
        try:
            self.config_init = self.parser.instantiate(self.config)
        except (ValueError, MisconfigurationException, ImportError) as error:
            raise _as_user_error(error) from None
        self.datamodule = self.config_init.data


def _as_user_error(error: BaseException) -> UserError:
    """jsonargparse wraps what a constructor raises, so look for our own message inside."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, UserError):
            return cause
        cause = cause.__cause__ or cause.__context__
    return UserError(" ".join(str(error).split()))


def _without_nulls(values: Layer, prefix: str = "") -> Layer:
    kept = {}
    for name, value in values.items():
        if isinstance(value, dict) and prefix + name in SECTIONS:
            kept[name] = _without_nulls(value, f"{prefix}{name}.")
        elif value is not None:
            kept[name] = value
    return kept
