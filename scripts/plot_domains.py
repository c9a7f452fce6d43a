"""Draws the experts that each source uses: python scripts/plot_domains.py analysis.json OUT.png"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure

analysis_file, picture_file = sys.argv[1:]
analysis = json.loads(Path(analysis_file).read_text(encoding="utf-8"))
by_layer = np.array([layer["domain_shares"] for layer in analysis["layers"]], float)
percentages = 100 * by_layer.swapaxes(0, 1)  # [sources, layers, experts]
chance = 100 * analysis["experts_per_token"] / analysis["num_experts"]
sources = analysis["sources"]

figure = Figure(figsize=(3.3 * len(sources) + 1, 3.1), layout="constrained")
(panels,) = figure.subplots(1, len(sources), sharey=True, squeeze=False)
for panel, source, values in zip(panels, sources, percentages, strict=True):
    image = panel.imshow(values, cmap="RdBu_r", norm=TwoSlopeNorm(chance, 0, 100), aspect="auto")
    panel.set_title(source, parse_math=False)
    panel.set_xlabel("expert")
panels[0].set_ylabel("MoE layer")
figure.colorbar(image, ax=panels, label="% of tokens that chose it", ticks=[0, chance, 50, 100])
figure.savefig(picture_file, dpi=100)
