"""From a study's definition to its arms and their trials, each checked as `fit` would check it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from moe_lightning.commands.config import lookup
from moe_lightning.commands.launching import planning_trainer
from moe_lightning.commands.settings import Settings
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.sources.mix import list_sources
from moe_lightning.errors import UserError, require
from moe_lightning.launch.provenance import digests, own_source
from moe_lightning.model.architecture import Architecture
from moe_lightning.study.arms import Arm, Study, Trial, total_twin
from moe_lightning.study.definition import AUTOMATIC, PROTOCOL_KEYS, ArmDefinition, Definition, Protocol
from moe_lightning.study.search import ABSENT, Search, setting_of
from moe_lightning.training.causality import check_causality
from moe_lightning.training.summary import describe_model


class Resolver:
    """Makes arms from the same settings and data. `trainers` gets a Trainer for each."""

    def __init__(self, base: Settings) -> None:
        self.base = base
        self.trainers: list[Trainer] = []
        self._start: Any = ...  # the init_from with which the data was first opened

    def arm(self, definition: ArmDefinition, more: dict[str, Any] | None = None) -> Arm:
        """`more` are settings on top of the arm's own."""
        layers = [layer for layer in (definition.overrides, more) if layer]
        settings = self.base.with_flags(*layers) if layers else self.base
        self.trainers.append(trainer := planning_trainer(settings))
        data = self._open_data(settings)
        arch = settings.build_module(settings.arch_for(self.data.text_tokenizer.vocab_size)).arch
        check_comparable(settings, trainer)
        if settings.values["model"].get("check_causality", True):
            check_causality(arch, trainer.max_steps)
        arm = resolve_arm(definition, settings.values_for(arch), data.windows_per_step(trainer))
        inputs = {f"the source of {name}": digests([file]) for name, file in own_source(arm.values).items()}
        if (start := settings.init_from) is not None:
            files = sorted(start.path.resolve().iterdir()) if start.path.is_dir() else [start.path]
            inputs["the weights of init_from"] = digests(files)
        return replace(arm, inputs=inputs | self._streamed)

    def _open_data(self, settings: Settings) -> CorpusDataModule:
        data = settings.datamodule
        if not isinstance(data, CorpusDataModule):
            raise UserError(
                "a study must know its arms' tokens. Use data.source, or subclass CorpusDataModule"
            )
        if settings.init_from is not None:
            settings.check_tokenizer_flag(settings.init_from)
        if settings.values["init_from"] != self._start:
            settings.open_data(settings.init_from)
            if self._start is ...:
                self.data, self._start = data, settings.values["init_from"]
                self._streamed = {"the streamed files": streamed_files(data)} if data.stream else {}
            same = data.text_tokenizer.to_dict() == self.data.text_tokenizer.to_dict()
            require(same, "its init_from brings another tokenizer")
        return data

    def trials(self, arm: Arm, search: Search) -> tuple[Trial, ...]:
        """Each trains on the arm's tokens, whatever it does to the batch."""
        trials: list[Trial] = []
        for name, point in search.points().items():
            try:
                given, varied = self._with_settings(arm, point)
            except UserError as error:
                raise UserError(f"search, {name} of arm {arm.name}: {error}") from None
            varied = varied.with_steps(max(1, round(arm.tokens / varied.tokens_per_step)))
            own = {key: setting_of(arm.values, key) for key in search.spaces if not point}
            folder = next((each.folder for each in trials if each.arm.values == varied.values), name)
            trials.append(
                Trial(
                    name,
                    given | {key: value for key, value in own.items() if value is not ABSENT},
                    varied,
                    folder,
                )
            )
        return tuple(trials)

    def _with_settings(self, arm: Arm, point: dict[str, Any]) -> tuple[dict[str, Any], Arm]:
        """Those of `point` that the arm has. One may bring or remove another, as optim.name does."""
        given: dict[str, Any] = {}
        varied = arm
        for _ in point:
            usable = {
                key: value for key, value in point.items() if setting_of(varied.values, key) is not ABSENT
            }
            if usable == given:
                break
            given, varied = usable, self.arm(arm.definition, usable)
        return given, varied


def streamed_files(data: CorpusDataModule) -> dict[str, str]:
    """A stream has no hash of its text."""
    shards = [shard for listed in list_sources(data.weighted_sources()).values() for shard in listed]
    remote = {shard.path: f"{shard.size} {shard.stamp}" for shard in shards if "://" in shard.path}
    return digests([Path(shard.path) for shard in shards if shard.path not in remote]) | remote


def resolve(definition: Definition, base: Settings) -> tuple[Study, list[Trainer]]:
    """Check every arm and trial, and read the data. Also returns their Trainers."""
    offsets, search = {arm.seed_offset for arm in definition.arms}, definition.search
    protocol = Protocol(**{key: base.config[key] for key in PROTOCOL_KEYS})
    protocol = protocol.with_seeds(base.values["seed_everything"], offsets, search is not None)
    require(
        definition is not AUTOMATIC or base.arch.moe is not None,
        "this config is dense, so there is no MoE to compare. Set --model.arch.moe.num_experts=8, "
        "or name the arms in a study file",
    )
    resolver, arms = Resolver(base), []
    for each in definition.arms:
        try:
            arm = resolver.arm(each)
            require(
                not (protocol.learning_rates and arm.values["optimizer"]),
                "learning_rates tunes model.optim, and --optimizer takes its place. Search optimizer.lr",
            )
        except UserError as error:
            raise (UserError(f"arm {each.name}: {error}") if each.overrides else error) from None
        trials = resolver.trials(arm, search) if search else rate_trials(arm, protocol.learning_rates)
        arms.append(replace(arm, trials=trials))
    for key in search.spaces if search else []:
        require(
            any(key in trial.settings for arm in arms for trial in arm.trials),
            f"search names {key}, and no arm has a use for such a setting. `fit --print_config` lists them",
        )
    baseline, data = next(arm for arm in arms if arm.name == definition.baseline), resolver.data
    corpus = data.data_sha256, data.train_tokens, data.leak
    return Study(definition.title, arms, baseline, protocol, *corpus, search), resolver.trainers


def rate_trials(arm: Arm, rates: list[float]) -> tuple[Trial, ...]:
    return tuple(
        Trial(f"lr-{rate}", {f"model.optim.{arm.rate_key}": rate}, arm.with_rate(rate), f"lr-{rate}")
        for rate in rates
    )


def check_comparable(settings: Settings, trainer: Trainer) -> None:
    require(trainer.limit_val_batches, "a study compares validation losses. Unset trainer.limit_val_batches")
    require(trainer.num_nodes == 1, "each run of a study trains on one machine. Set trainer.num_nodes=1")
    for key in ("ckpt_path", "trainer.fast_dev_run", "trainer.overfit_batches"):
        require(not lookup(settings.values, key), f"a study trains each run from end to end. Leave out {key}")


def resolve_arm(definition: ArmDefinition, values: dict[str, Any], windows: int) -> Arm:
    values = {**values, "run_dir": None}
    arch, matched_total = Architecture.from_dict(values["model"]["arch"]), None
    if definition.twin is not None:
        require(
            values["init_from"] is None,
            "a dense twin cannot start from an MoE's weights. Drop init_from, or write a study file",
        )
        if definition.twin == "total":
            matched_total = describe_model(arch)["total_parameters"]
        arch = total_twin(arch) if definition.twin == "total" else arch.dense_twin()
        values["model"] = {**values["model"], "arch": arch.to_dict()}
        if "balancers" in values["model"]:
            values["model"]["balancers"] = {}
    return Arm(definition, values, describe_model(arch), windows * arch.context_length, matched_total)
