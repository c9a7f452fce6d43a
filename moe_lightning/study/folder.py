"""The files of a study folder, and the rule that its runs all belong to one study."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from moe_lightning.data.cache import fingerprint
from moe_lightning.errors import UserError
from moe_lightning.runs.added_settings import without_added_defaults
from moe_lightning.runs.atomic import write_text
from moe_lightning.study.arms import Arm, Study
from moe_lightning.training.resuming import LOCATION, differences

FORMAT_VERSION = 2  # version 1 takes its times from whole runs, and did not record its inputs
STUDY_FILES = (
    "results.json",
    "results.md",
    "report.html",
    "plot.png",
    "plot.pdf",
    "search.png",
    "search.pdf",
    "runs.csv",
    "clock.json",
    "arms",
    "equal_time",
    "budgets",
    "tuning",
)


def identity(study: Study) -> dict[str, Any]:
    """The settings that decide whether a run belongs to this study. Seeds and budgets are not among them."""

    def settings(arm: Arm) -> dict[str, Any]:
        values = {**without_added_defaults(arm.values), "seed_offset": arm.definition.seed_offset}
        data = values["data"]
        data.pop("reading_rules", None)  # the manifest has them beside the identity
        if study.data_sha256 is not None and not isinstance(data["source"], dict):
            values["data"] = {key: value for key, value in data.items() if key not in LOCATION}
        return {
            key: value
            for key, value in values.items()
            if key not in ("run_dir", "seed_everything", "check_memory")
        }

    return json.loads(  # as it will read back
        json.dumps(
            {
                "data_sha256": study.data_sha256,
                "baseline": study.baseline.name,
                "learning_rates": study.protocol.learning_rates,
                "tuning_seeds": study.protocol.tuning_seeds,
                "equal_time": study.protocol.equal_time,
                "arms": {arm.definition.folder_name: settings(arm) for arm in study.arms},
                **({"search": study.search.describe()} if study.search else {}),
            }
        )
    )


def inputs(arm: Arm) -> dict[str, str]:
    """One digest for each of its inputs, wherever their files lie."""
    groups = [group for each in (arm, *(trial.arm for trial in arm.trials)) for group in each.inputs.items()]
    return {what: fingerprint(list(files.values())) for what, files in groups}


class StudyFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.manifest = self.path / "study.json"

    @classmethod
    def named_after(cls, name: str, study: Study) -> "StudyFolder":
        """The same study always gets the same folder, so the same command continues it."""
        digest = hashlib.sha256(json.dumps(identity(study), sort_keys=True).encode()).hexdigest()
        return cls(Path("runs", f"compare-{name}-{digest[:8]}"))

    def check(self, study: Study) -> dict[str, Any]:
        """Refuse a folder that holds something else. Returns its manifest, with this study's arms added."""
        now = identity(study)
        made_by = {arm.definition.folder_name: inputs(arm) for arm in study.arms}
        if not self.manifest.exists():
            taken = (*STUDY_FILES, "config.yaml", "checkpoints")
            if self.path.is_file() or any((self.path / name).exists() for name in taken):
                raise UserError(f"{self.path} holds something other than a study. Choose another --run_dir")
            return {"format_version": FORMAT_VERSION, **now, "inputs": made_by}
        try:
            earlier = json.loads(self.manifest.read_text(encoding="utf-8"))
            version = earlier["format_version"]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self.manifest} is not a study's manifest. Choose another --run_dir") from None
        if version not in (1, FORMAT_VERSION):
            raise UserError(f"{self.manifest} has format version {version}. Upgrade moe-lightning")
        shared = [key for key in dict.fromkeys([*now, "search"]) if key != "arms"]
        changes = [
            (key, earlier.get(key), now.get(key)) for key in shared if earlier.get(key) != now.get(key)
        ]
        for name in now["arms"]:
            if name in earlier["arms"]:
                found = differences(earlier["arms"][name], now["arms"][name])
                changes += [(f"{key} of arm {name}", old, new) for key, old, new in found]
        for key, old, new in changes:
            raise UserError(
                f"{key} was {old!r:.70} when the runs in {self.path} began, and is now {new!r:.70}. "
                "Restore it, or use another --run_dir"
            )
        recorded = made_by | earlier.get("inputs", {})
        for name, digests in made_by.items():
            for what, _ in sorted(digests.items() ^ recorded[name].items()):
                raise UserError(
                    f"{what} changed after the runs in {self.path} began, so they are another study's. "
                    "Undo that, or start anew: name another --run_dir, or delete that folder"
                )
        return {**earlier, "arms": now["arms"] | earlier["arms"], "inputs": recorded}

    @contextmanager
    def claimed(self, study: Study) -> Iterator[None]:
        """Lock the folder and write its manifest."""
        with locked(self.path):
            write_text(self.manifest, json.dumps(self.check(study), indent=2) + "\n")
            yield


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=1)
    except Timeout:
        raise UserError(f"another process is running the study in {folder}. Wait for it") from None
    try:
        yield
    finally:
        lock.release()
