"""A study's folder, and how the same command finds it again."""

import glob
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from moe_lightning.errors import UserError
from moe_lightning.report.plain_data import from_plain, write_json
from moe_lightning.runs import migrate
from moe_lightning.study.design.arms import Study
from moe_lightning.study.design.resolving import StudyResolver
from moe_lightning.study.running.manifest import Manifest, name_suffix

RUNS = Path("runs")
MANIFEST = "study.json"
# A folder that holds one of these and no manifest belongs to something else, which a study would overwrite.
RESERVED_NAMES = (
    "results.json",
    "results.md",
    "report.html",
    "tables.tex",
    "plot.png",
    "plot.pdf",
    "search.png",
    "search.pdf",
    "runs.csv",
    "clock.json",
    "arms",
    "budgets",
    "tuning",
    "config.yaml",
    "checkpoints",
)


class StudyFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.manifest = self.path / MANIFEST

    @property
    def is_taken(self) -> bool:
        return self.path.is_file() or any((self.path / name).exists() for name in (MANIFEST, *RESERVED_NAMES))

    def read_manifest(self) -> Manifest | None:
        """None if no study has begun here."""
        if not self.manifest.exists():
            return None
        try:
            stored = json.loads(self.manifest.read_text(encoding="utf-8"))
            return from_plain(Manifest, migrate.study_manifest(stored, self.manifest))
        except UserError:
            raise
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self.manifest} is not a study's manifest. Choose another --run_dir") from None

    def check(self, study: Study) -> Manifest:
        """Refuse a folder that holds something else. Returns its manifest, with this study's arms added."""
        now = Manifest.of(study)
        earlier = self.read_manifest()
        if earlier is None:
            if self.is_taken:
                raise UserError(f"{self.path} holds something other than a study. Choose another --run_dir")
            return now
        if change := next(earlier.changed_settings(now), None):
            raise UserError(
                f"{self.path} holds the runs of another study: {change}. Restore it, or use another --run_dir"
            )
        if what := next(earlier.changed_inputs(now), None):
            raise UserError(
                f"{what} changed after the runs in {self.path} began, so they are another study's. "
                "Undo that, or start anew: name another --run_dir, or delete that folder"
            )
        return earlier.extended_by(now)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=1)
        except Timeout:
            raise UserError(f"another process is running the study in {self.path}. Wait for it") from None
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def claimed(self, study: Study) -> Iterator[Manifest]:
        """Lock the folder, and write its manifest."""
        with self.locked():
            manifest = self.check(study)
            migrate.study_folder(self.path)
            write_json(self.manifest, manifest)
            yield manifest


def open_study(
    resolver: StudyResolver, verb: str, extra_arms: Collection[str] = ()
) -> tuple[Study, StudyFolder]:
    """The study that the user asks for, and the folder that holds it or will.

    A study that has begun keeps the defaults and the search's values that it began with. `extra_arms` and
    the controls of `why` share the folder of the study without them.
    """
    study = resolver.resolve()
    run_dir = resolver.request.run_dir
    if run_dir is None:
        added = {*extra_arms, *(arm.name for arm in study.arms if arm.definition.is_control)}
        own_arms = [arm.folder_name for arm in study.arms if arm.name not in added]
        study, folder = find_folder(study, resolver, f"{verb}-{resolver.request.name}", own_arms)
    else:
        folder = StudyFolder(run_dir)
        if earlier := folder.read_manifest():
            study = as_begun(study, resolver, earlier)
    folder.check(study)
    return study, folder


def as_begun(study: Study, resolver: StudyResolver, earlier: Manifest) -> Study:
    begun = earlier.to_keep(Manifest.of(study))
    return study if begun is None else resolver.resolve(begun)


def find_folder(
    study: Study, resolver: StudyResolver, prefix: str, arms: Collection[str]
) -> tuple[Study, StudyFolder]:
    """The folder under runs/ whose manifest is of this study, or else a new one.

    The end of a folder's name is never relied on: it only keeps the folders of different studies apart.
    """
    for folder, earlier in begun_studies(prefix):
        if earlier.arms.keys() >= set(arms):
            try:
                continued = as_begun(study, resolver, earlier)
            except UserError:  # what that study keeps does not go with these settings, so it is another
                continue
            if not any(earlier.changed_settings(Manifest.of(continued))):
                return continued, folder

    now = Manifest.of(study)
    given = [now.arms[name].given for name in arms]
    budget = [now.budget_seconds] if now.budget_seconds else []
    suffix = name_suffix([given, study.data_sha256, now.learning_rates, now.equal_time, *budget])
    while (folder := StudyFolder(RUNS / f"{prefix}-{suffix}")).is_taken:
        suffix = name_suffix(suffix)
    return study, folder


def begun_studies(prefix: str) -> list[tuple[StudyFolder, Manifest]]:
    """Those with the fewest arms come first, so that a study prefers its own folder to a larger study's."""
    found = []
    for path in sorted(RUNS.glob(f"{glob.escape(prefix)}-{'[0-9a-f]' * 8}")):
        folder = StudyFolder(path)
        if manifest := folder.read_manifest():
            found.append((folder, manifest))
    return sorted(found, key=lambda pair: len(pair[1].arms))
