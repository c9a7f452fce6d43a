"""study.json: what a study's runs share, so that its folder never takes the runs of another study."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from moe_lightning.config.differences import Difference, setting_differences
from moe_lightning.config.layers import lookup, merged
from moe_lightning.config.run_config import KEPT_SETTINGS
from moe_lightning.config.trainer import TrainerConfig
from moe_lightning.runs.migrate import STUDY_MANIFEST_VERSION
from moe_lightning.runs.record import RunRecord, describe
from moe_lightning.setting import Effect
from moe_lightning.study.design.arm_builder import STREAMED_FILES
from moe_lightning.study.design.arms import Arm, Study
from moe_lightning.study.design.equal_training import STEPS
from moe_lightning.study.design.resolving import AsBegun
from moe_lightning.study.design.search import Search
from moe_lightning.study.results import Machine


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def name_suffix(value: Any) -> str:
    """Eight characters that tell apart the folders of different commands."""
    return digest(value)[:8]


@dataclass(frozen=True)
class ArmEntry:
    record: dict[str, Any]  # a RunRecord
    seed_offset: int
    given: dict[str, Any] | None  # its settings as the user gave them; None if they are not known
    chosen: list[str]  # those of the kept settings that the user gave
    inputs: dict[str, str] | None  # a digest of each input, wherever its files lie; None if not known

    @classmethod
    def of(cls, arm: Arm, study: Study) -> "ArmEntry":
        inputs = {}
        for variant in (arm, *(trial.arm for trial in arm.trials)):
            for what, files in variant.inputs.items():
                inputs[what] = digest(list(files.values()))
        # A round trip through JSON makes them compare equal to what is read back.
        record, given = json.loads(json.dumps([study.records[arm.name].to_dict(), study.given[arm.name]]))
        given_settings = merged([*given["files"], *given["flags"]])
        chosen = [key for key in KEPT_SETTINGS if lookup(given_settings, key) is not None]
        return cls(record, arm.definition.seed_offset, given, chosen, inputs)

    def differences(self, now: "ArmEntry") -> list[Difference]:
        before = RunRecord.from_dict(self.record)
        after = RunRecord.from_dict(now.record)
        found = before.recipe_differences(after)
        # These do not decide a run's loss, but they decide its speed, which a study judges too.
        settings = setting_differences(before.config.to_dict(), after.config.to_dict())
        found += [each for each in settings if each.effect is Effect.NONE]
        found += setting_differences(before.config.init_from, after.config.init_from, "init_from")
        if self.seed_offset != now.seed_offset:
            found.append(Difference("seed_offset", self.seed_offset, now.seed_offset, Effect.FIXED))
        # The record knows a stream's files by their names alone, which files in another folder may share.
        if STREAMED_FILES in self.changed_inputs(now):
            sources = [each.config.to_dict()["data"].get("source") for each in (before, after)]
            found += setting_differences(sources[0], sources[1], "data.source")
        return found

    def changed_inputs(self, now: "ArmEntry") -> list[str]:
        if self.inputs is None or now.inputs is None:
            return []
        return sorted({what for what, _ in self.inputs.items() ^ now.inputs.items()})

    def kept_settings(self, now: "ArmEntry") -> dict[str, Any]:
        """The earlier values of the kept settings that differ although the user has never given them."""
        before = RunRecord.from_dict(self.record).kept_settings()
        after = RunRecord.from_dict(now.record).kept_settings()
        chosen = {*self.chosen, *now.chosen}
        return {key: old for key, old in before.items() if key not in chosen and after.get(key, old) != old}

    def _steps_as_given(self, given: dict[str, Any]) -> dict[str, Any]:
        """Before arms got equal training, each took the study's steps, whatever its batch."""
        steps = lookup(self.record["config"], STEPS)
        asked = lookup(merged([*given["files"], *given["flags"]]), STEPS, TrainerConfig.max_steps)
        return {STEPS: steps} if str(asked) == str(steps) else {}

    def changed_defaults(self, now: "ArmEntry") -> dict[str, Any]:
        """The earlier values of the settings that differ although the user has given the same."""
        if self.given is None and now.given is not None:
            return self.kept_settings(now) | self._steps_as_given(now.given)
        if self.given != now.given:
            return self.kept_settings(now)
        return {
            each.key: each.old
            for each in setting_differences(self.record["config"], now.record["config"])
            # The size of the vocabulary follows from the text, and is no default.
            if each.effect is not Effect.ATTEMPT
            and each.key not in ("seed_everything", "model.arch.vocab_size")
        }


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """Seeds and budgets are not in it, so they can be added to a finished study. So can arms."""

    format_version: int = STUDY_MANIFEST_VERSION
    baseline: str
    learning_rates: list[float]
    tuning_seeds: list[int] | None
    equal_time: bool
    search: Search | None  # with the values that were drawn
    arms: dict[str, ArmEntry]  # by the name of the arm's folder
    inputs_recorded: bool = True  # false if runs were trained before the inputs had digests
    machines: list[Machine] = field(default_factory=list)  # of runs that do not list their own
    budget_seconds: float | None = None
    budget_steps: int | None = None  # the baseline's

    @classmethod
    def of(cls, study: Study) -> "Manifest":
        return cls(
            baseline=study.baseline.name,
            learning_rates=study.protocol.learning_rates,
            tuning_seeds=study.protocol.tuning_seeds,
            equal_time=study.protocol.equal_time,
            search=study.search,
            arms={arm.folder_name: ArmEntry.of(arm, study) for arm in study.arms},
            budget_seconds=study.budget_seconds,
            budget_steps=study.budget_steps,
        )

    def _shared_arms(self, now: "Manifest") -> Iterator[tuple[str, ArmEntry, ArmEntry]]:
        for name, entry in now.arms.items():
            if name in self.arms:
                yield name, self.arms[name], entry

    def changed_settings(self, now: "Manifest") -> Iterator[str]:
        """A phrase for each thing that makes `now` another study."""
        for key in ("baseline", "learning_rates", "tuning_seeds", "equal_time", "budget_seconds"):
            if getattr(self, key) != getattr(now, key):
                yield str(Difference(key, getattr(self, key), getattr(now, key), Effect.FIXED))
        if self.search != now.search:
            yield "search is not the same"
        for name, before, after in self._shared_arms(now):
            for difference in before.differences(after):
                yield f"in arm {name}, {describe(difference)}"

    def changed_inputs(self, now: "Manifest") -> Iterator[str]:
        for _, before, after in self._shared_arms(now):
            yield from before.changed_inputs(after)

    def to_keep(self, now: "Manifest") -> AsBegun | None:
        """What the same command gave when the study began, where it gives something else `now`."""
        search = None
        if (
            self.search
            and now.search
            and self.search != now.search
            and self.search.asks_the_same_as(now.search)
        ):
            search = self.search
        defaults = {name: before.changed_defaults(after) for name, before, after in self._shared_arms(now)}
        for name in now.arms.keys() - self.arms.keys():  # an added arm is to compare with the others
            defaults[name] = next(iter(self.arms.values())).kept_settings(now.arms[name])
        steps = self.budget_steps if self.budget_seconds == now.budget_seconds else None
        if search is None and steps is None and not any(defaults.values()):
            return None
        return AsBegun(search, defaults, steps)

    def extended_by(self, now: "Manifest") -> "Manifest":
        return replace(self, arms=self.arms | now.arms)
