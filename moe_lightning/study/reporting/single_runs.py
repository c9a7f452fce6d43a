"""What is shown of one run of each arm, because experts and samples cannot be averaged over seeds."""

from collections.abc import Sequence

import numpy as np

from moe_lightning.analysis.health import DEAD
from moe_lightning.report.sections import Cell, HeatMap, Sample, Section
from moe_lightning.study.results import ShownRun, StudyResults
from moe_lightning.training.monitor.pictures import Scale

# Blue, white and red, all light enough for dark text.
LOAD_COLOURS = Scale([(103, 169, 207), (247, 247, 247), (230, 110, 85)], (0, 1, 2))
IDLE_COLOUR = "#1c2128"
USAGE_NOTE = (
    "Each cell is an expert, coloured by its share of its layer's choices on the validation text. White is "
    "an even share, blue is less, and full red is twice that or more. Black is an idle expert, with under "
    f"{DEAD:.0%} of an even share. Healthy routing is pale."
)


def single_run_sections(results: StudyResults) -> list[Section]:
    heat_maps = []
    samples = []
    for name, arm in results.arms.items():
        caption = f"{name}, seed {arm.shown.seed}"
        if arm.shown.expert_usage:
            heat_maps.append(usage_map(caption, arm.shown))
        if arm.shown.sample:
            samples.append(Sample(caption, arm.shown.sample))
    sections = []
    if heat_maps:
        sections.append(Section("Expert usage", heat_maps=heat_maps, note=USAGE_NOTE))
    if samples:
        note = "Text that one run of each arm wrote after training. It plays no part in the verdict."
        sections.append(Section("Samples", samples=samples, note=note))
    return sections


def usage_map(caption: str, run: ShownRun) -> HeatMap:
    assert run.expert_usage
    layers = zip(run.moe_layers, run.expert_usage, strict=False)
    rows = {f"layer {layer}": usage_cells(shares) for layer, shares in layers}
    loads = [share * len(shares) for shares in run.expert_usage for share in shares]
    note = f"The busiest expert has {max(loads):.1f} times an even share."
    if idle := sum(load < DEAD for load in loads):
        note += f" Idle: {idle} of the {len(loads)} experts."
    return HeatMap(caption, rows, note)


def usage_cells(shares: Sequence[float]) -> list[Cell]:
    loads = np.array(shares) * len(shares)
    cells = []
    for expert, (red, green, blue) in enumerate(LOAD_COLOURS.paint(loads)):
        title = f"expert {expert}: {shares[expert]:.1%}"
        if loads[expert] < DEAD:
            cells.append(Cell(IDLE_COLOUR, "", title))
        else:
            cells.append(Cell(f"#{red:02x}{green:02x}{blue:02x}", f"{shares[expert]:.0%}", title))
    return cells
