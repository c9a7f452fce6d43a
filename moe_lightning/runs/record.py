"""What a run is: its settings, its three identities, its command, and each change made on continuing.

Whatever wants to know whether two things are the same asks `differences`, or one of the methods built on it.
Whether the losses of two different runs compare is the question of `comparing.py`.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from enum import Enum
from typing import Any

from moe_lightning.config.differences import Difference, brief, setting_differences
from moe_lightning.config.layers import is_set, lookup
from moe_lightning.config.run_config import KEPT_SETTINGS, OwnClass, RunConfig
from moe_lightning.data.locations import map_paths
from moe_lightning.errors import UserError
from moe_lightning.setting import Effect

TEXT = "the text in data.source"
WINDOWS = "data.batch_size × trainer.accumulate_grad_batches × processes"
TOKENIZER = "what data.tokenizer gives"
VALIDATION = "the validation text of data.source"
START = "the weights that the run started from"
CHANGES = "what was changed on continuing"
# Lightning's callbacks that leave the weights alone. Any other may change them, as an EMA does.
WATCHING_CALLBACKS = ("Monitor", "ModelCheckpoint", "ModelSummary", "ProgressBar", "Timer", "EarlyStopping")


class Identity(Enum):
    MODEL = "model"
    TRAINING = "training"
    SCORING = "scoring"


@dataclass(frozen=True)
class ModelIdentity:
    """With the settings whose effect is MODEL, this says what function the weights compute."""

    tokenizer_sha256: str | None = None
    chat_template_sha256: str | None = None

    @classmethod
    def of_tokenizer(cls, stored: Mapping[str, Any] | None) -> "ModelIdentity":
        """`stored` is a tokenizer's `to_dict()`."""
        if stored is None:
            return cls()
        not_tokens = ("version", "chat_template", "special_tokens", "options", "config_ids", "generation")
        tokens = {key: value for key, value in stored.items() if key not in not_tokens}
        template = stored.get("chat_template")
        return cls(_sha256(tokens), _sha256(template) if template else None)


@dataclass(frozen=True)
class Change:
    """A setting that a continued run was given anew. It applies after `step` steps."""

    step: int
    key: str
    old: Any
    new: Any
    decides_result: bool

    def __str__(self) -> str:
        return f"{self.key} was {brief(self.old)} and is now {brief(self.new)}"


@dataclass(frozen=True)
class TrainingIdentity:
    """With the settings that decide the training, this says how the weights came to be."""

    data_sha256: str | None = None  # None for a stream, and for a DataModule of the user's own
    windows_per_step: int | None = None
    changes: tuple[Change, ...] = ()
    bytes_per_token: float | None = None  # of the training text


@dataclass(frozen=True)
class ScoringIdentity:
    """The very tokens that validation scores, and the text that they stand for."""

    val_sha256: str | None = None
    val_tokens: int | None = None  # how many of them were scored, once a validation has run
    # These two are known only if the tokens are all of the held-out text.
    text_sha256: str | None = None
    text_tokens: int | None = None
    val_overlap: float | None = None  # the share of the scored text that is trained on too

    @property
    def whole_text(self) -> str | None:
        """The hash of the held-out text, unless only a part of it is scored."""
        return self.text_sha256 if self.val_tokens in (None, self.text_tokens) else None


@dataclass(frozen=True)
class Origin:
    """Where the weights came from, if they did not start from the seed."""

    verb: str  # init_from, import, prune, upcycle, save, or Trainer.fit for a module that is trained again
    source: str | None = None  # a folder, a checkpoint or a Hub name
    step: int = 0  # the steps that the source had taken
    record: "RunRecord | None" = None
    context_length: int = 0  # the longest sequence that the source reads, if that is known


@dataclass(frozen=True)
class RunRecord:
    """A fact that is None is not known, and is not compared."""

    config: RunConfig
    model: ModelIdentity = ModelIdentity()
    training: TrainingIdentity = TrainingIdentity()
    scoring: ScoringIdentity = ScoringIdentity()
    command: str | None = None
    origin: Origin | None = None
    budget_seconds: float | None = None  # the time from which its number of steps was worked out
    # The settings that `config` really knows, by their keys or sections. None: all, as after `fit`.
    # A user's own Trainer tells us only some, and an imported model has none but its architecture.
    known: tuple[str, ...] | None = None

    def knows(self, key: str) -> bool:
        return self.known is None or any(f"{key}.".startswith(f"{each}.") for each in self.known)

    @property
    def has_readable_data(self) -> bool:
        """Whether its text can be read again without importing a class of the user's."""
        return self.knows("data") and not isinstance(self.config.data, OwnClass)

    def kept_settings(self) -> dict[str, Any]:
        """By dotted key, the settings that this run keeps on continuing unless the user gives them."""
        values = self.config.to_dict()
        return {key: lookup(values, key) for key in KEPT_SETTINGS if self.knows(key) and is_set(values, key)}

    def continued_as(self, now: "RunRecord", step: int, cure: str) -> "RunRecord":
        """The record of this run as it goes on from `step` under `now`. What cannot change is refused."""
        found = differences(self, now, Identity.TRAINING, Identity.MODEL)
        if self.scoring.val_sha256 and now.scoring.val_sha256:
            found += differences(self, now, Identity.SCORING)
        for difference in found:
            if difference.effect is not Effect.ADJUSTABLE and difference.key not in (START, CHANGES):
                raise UserError(f"{describe(difference)}, which a continued run cannot follow. {cure}")
        changes = [
            Change(step, each.key, each.old, each.new, each.effect is Effect.ADJUSTABLE)
            for each in _differing_settings(self, now)
        ]
        training = replace(now.training, changes=(*self.training.changes, *changes))
        scoring = replace(now.scoring, val_tokens=self.scoring.val_tokens)
        command = self.command or now.command
        begun_with = replace(now, command=command, origin=self.origin, budget_seconds=self.budget_seconds)
        return replace(begun_with, training=training, scoring=scoring)

    def recipe_differences(self, other: "RunRecord") -> list[Difference]:
        """Empty if the two are seeds of one experiment, whose losses may be averaged."""
        return self.differences_in_making(other) + differences(self, other, Identity.SCORING)

    def differences_in_making(self, other: "RunRecord") -> list[Difference]:
        """All but the seed that may have made the weights of the two differ."""
        found = differences(self, other, Identity.MODEL, Identity.TRAINING)
        if self.knows("trainer.callbacks") and other.knows("trainer.callbacks"):
            found += _fact("trainer.callbacks", _acting_callbacks(self), _acting_callbacks(other))
        return [each for each in found if each.key != "seed_everything"]

    def to_dict(self) -> dict[str, Any]:
        origin = None
        if self.origin is not None:
            earlier = self.origin.record
            origin = {**vars(self.origin), "record": earlier.to_dict() if earlier else None}
        changes = [asdict(change) for change in self.training.changes]
        return {
            "command": self.command,
            "budget_seconds": self.budget_seconds,
            "model": asdict(self.model),
            "training": {**vars(self.training), "changes": changes},
            "scoring": asdict(self.scoring),
            "config": self.config.to_dict(),
            "known": None if self.known is None else list(self.known),
            "origin": origin,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "RunRecord":
        origin = None
        if values["origin"] is not None:
            earlier = values["origin"]["record"]
            origin = Origin(**{**values["origin"], "record": cls.from_dict(earlier) if earlier else None})
        changes = tuple(Change(**change) for change in values["training"]["changes"])
        return cls(
            config=RunConfig.from_dict(values["config"]),
            model=ModelIdentity(**values["model"]),
            training=TrainingIdentity(**{**values["training"], "changes": changes}),
            scoring=ScoringIdentity(**values["scoring"]),
            command=values["command"],
            origin=origin,
            budget_seconds=values.get("budget_seconds"),
            known=None if values["known"] is None else tuple(values["known"]),
        )


def differences(old: RunRecord, new: RunRecord, *identities: Identity) -> list[Difference]:
    """Where two records differ within these identities. A cause comes before what follows from it."""
    compare = {
        Identity.MODEL: _model_differences,
        Identity.TRAINING: _training_differences,
        Identity.SCORING: _scoring_differences,
    }
    return [difference for identity in identities for difference in compare[identity](old, new)]


def describe(difference: Difference) -> str:
    """For a message. The values of a hash would tell the reader nothing."""
    if difference.key in (TEXT, TOKENIZER, VALIDATION, CHANGES):
        return f"{difference.key} is not the same"
    return str(difference)


def _model_differences(old: RunRecord, new: RunRecord) -> Iterator[Difference]:
    yield from _fact(TOKENIZER, old.model.tokenizer_sha256, new.model.tokenizer_sha256)
    yield from _fact(TOKENIZER, old.model.chat_template_sha256, new.model.chat_template_sha256)
    yield from (each for each in _differing_settings(old, new) if each.effect is Effect.MODEL)


def _training_differences(old: RunRecord, new: RunRecord) -> Iterator[Difference]:
    yield from _fact(TEXT, old.training.data_sha256, new.training.data_sha256)
    deciding = [Effect.FIXED, Effect.ADJUSTABLE]
    if not _hash_covers_reading(old, new):
        deciding.append(Effect.READING)
    yield from (each for each in _differing_settings(old, new) if each.effect in deciding)
    yield from _fact(WINDOWS, old.training.windows_per_step, new.training.windows_per_step)
    yield from _fact(START, _start(old), _start(new))
    yield from _fact(CHANGES, _deciding_changes(old), _deciding_changes(new))


def _scoring_differences(old: RunRecord, new: RunRecord) -> Iterator[Difference]:
    if old.scoring.val_sha256 and new.scoring.val_sha256:
        yield from _fact(VALIDATION, old.scoring.val_sha256, new.scoring.val_sha256)
    else:  # without a digest of the tokens, all that decides them must agree
        for each in (*_training_differences(old, new), *_model_differences(old, new)):
            is_data = each.key.startswith("data.") and each.key != WINDOWS
            if is_data or each.key in (TEXT, TOKENIZER, "model.arch.context_length"):
                yield each
    yield from _fact("the number of scored tokens", old.scoring.val_tokens, new.scoring.val_tokens)


def _fact(name: str, old: Any, new: Any) -> Iterator[Difference]:
    if old is not None and new is not None and old != new:
        yield Difference(name, old, new, Effect.FIXED)


def _differing_settings(old: RunRecord, new: RunRecord) -> list[Difference]:
    before = old.config.to_dict()
    after = new.config.to_dict()
    # Nothing else checks the files of a user's DataModule, so there the whole path counts.
    if new.training.data_sha256 is not None or not isinstance(new.config.data, OwnClass):
        before["data"] = _without_folders(before["data"])
        after["data"] = _without_folders(after["data"])
    return [
        each
        for each in setting_differences(before, after)
        if each.effect is not Effect.ATTEMPT and old.knows(each.key) and new.knows(each.key)
    ]


def _without_folders(data: dict[str, Any]) -> dict[str, Any]:
    """The data settings with each file known by its name alone, so that it may move. What is in it is
    checked by the hash, or in a stream by the cursor."""

    def file_name(path: str) -> str:
        return os.path.basename(path) if os.path.isabs(path) else path

    data = map_paths(data, file_name)
    mix = data.get("source")
    if isinstance(mix, Mapping):
        renamed = {file_name(str(name)): entry for name, entry in mix.items()}
        if len(renamed) == len(mix):
            data["source"] = renamed
    return data


def _hash_covers_reading(*records: RunRecord) -> bool:
    """The entries of a mix hold weights too, which no hash of the text shows."""
    for record in records:
        is_mix = isinstance(record.config.to_dict()["data"].get("source"), Mapping)
        if record.training.data_sha256 is None or is_mix:
            return False
    return True


def _start(record: RunRecord) -> str:
    if record.origin is None:
        return "the seed's"
    return record.origin.source or record.origin.verb


def _acting_callbacks(record: RunRecord) -> list[Any]:
    callbacks = record.config.trainer.callbacks or []
    acting = []
    for callback in callbacks if isinstance(callbacks, list) else [callbacks]:
        class_path = str(lookup(callback, "class_path"))
        if not (class_path.startswith("lightning.") and class_path.endswith(WATCHING_CALLBACKS)):
            acting.append(callback)
    return acting


def _deciding_changes(record: RunRecord) -> list[Change]:
    return [change for change in record.training.changes if change.decides_result]


def _sha256(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
