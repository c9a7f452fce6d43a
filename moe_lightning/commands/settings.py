"""To be deleted: the old face of RunSetup."""

from typing import Any

from moe_lightning.runs.command_line import read_arguments
from moe_lightning.runs.start import tokenizer_of_start
from moe_lightning.training.fitting.setup import RunSetup


class Settings:
    def __init__(
        self, arguments: Any, verb: str = "fit", description: Any = None, add_flags: Any = None
    ) -> None:
        self._adopt(RunSetup(arguments, verb, description, add_flags))

    def _adopt(self, setup: Any) -> None:
        self.setup = setup
        self.arguments = setup.arguments
        self.config = setup.flags
        self.values = setup.config.to_dict()
        self.arch = setup.config.arch
        self.optim = setup.config.model.optim
        self.name = setup.arguments.name
        self.init_from = setup.start
        self.datamodule = setup.datamodule
        self.arch_for = setup.arch_for
        self.build_module = setup.build_module
        self.build_trainer = setup.build_trainer

    def with_flags(self, *layers: Any) -> "Settings":
        other = object.__new__(Settings)
        other._adopt(self.setup.with_flags(*layers))
        return other

    def open_data(self, start: Any = None) -> Any:
        return self.setup.open_data()

    def check_tokenizer_flag(self, start: Any) -> None:
        tokenizer_of_start(start, self.arguments, self.datamodule)

    def values_for(self, arch: Any) -> Any:
        return self.setup.config.with_arch(arch).to_dict()


def read_settings(
    argv: list[str], verb: str = "fit", description: Any = None, add_flags: Any = None
) -> Settings:
    return Settings(read_arguments(argv), verb, description, add_flags)
