"""How many tokens each part of an analysis reads, and which."""

from typing import NamedTuple

from moe_lightning.analysis.routed_model import RoutedModel
from moe_lightning.analysis.windows import Windows, longest_window
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.settings import DataSettings
from moe_lightning.errors import require

LARGE_MODEL = 500_000_000  # parameters
SHOWN_SOURCES = 8  # the most sources that are each sure of a window, and of a sample on the page
KNOCKOUT_TOKENS = 2**17  # without a budget, these are divided among the knock-outs


class Effort(NamedTuple):
    """Default numbers of tokens. None means no limit."""

    named_sources: int | None  # to read of sources that are not the run's own
    interventions: int | None  # to score each intervention on
    least_for_a_knockout: int
    knockout_budget: int | None  # over all knock-outs


FOR_SMALL = Effort(DataSettings.val_tokens, interventions=None, least_for_a_knockout=1, knockout_budget=None)
FOR_LARGE = Effort(12_288, interventions=1_536, least_for_a_knockout=1_536, knockout_budget=36_864)


class KnockoutPlan(NamedTuple):
    windows: Windows  # that score each knock-out
    budget: int | None  # tokens over all knock-outs


def effort_for(parameters: int) -> Effort:
    return FOR_LARGE if parameters > LARGE_MODEL else FOR_SMALL


def choose_windows(data: CorpusDataModule, tokens: int | None = None) -> Windows:
    """All validation windows, or about `tokens` from all over them."""
    return Windows.spread_over(data.validation_windows(), tokens, data.document_end)


def _enough_for_each_source(data: CorpusDataModule, tokens: int) -> int:
    """`tokens`, or more if that many would leave a source without a window."""
    window = longest_window(data.validation_windows())
    return max(tokens, window * min(len(data.val_names), SHOWN_SOURCES))


def intervention_windows(data: CorpusDataModule, effort: Effort, tokens: int | None) -> Windows:
    """`tokens` is what the user asked for, if anything."""
    if tokens is None and effort.interventions is not None:
        tokens = _enough_for_each_source(data, effort.interventions)
    return choose_windows(data, tokens)


def plan_knockouts(
    model: RoutedModel, data: CorpusDataModule, effort: Effort, tokens: int | None, budget: int | None
) -> KnockoutPlan | None:
    """`tokens` for each knock-out and the `budget` for all are what the user asked for, if anything."""
    if tokens == 0:
        return None
    if tokens is None:
        share = _share_of_one_expert(model, budget or effort.knockout_budget)
        windows = choose_windows(data, _enough_for_each_source(data, max(share, effort.least_for_a_knockout)))
    else:
        windows = choose_windows(data, tokens)

    if budget is not None:
        require(
            budget >= windows.tokens,
            f"one knock-out takes {windows.tokens:,} tokens. "
            "Raise --knockout_budget, or set --knockout_tokens=0",
        )
    elif tokens is None and effort.knockout_budget is not None:
        budget = max(effort.knockout_budget, windows.tokens)  # the default allows one knock-out at least
    return KnockoutPlan(windows, budget)


def _share_of_one_expert(model: RoutedModel, budget: int | None) -> int:
    experts = sum(model.expert_counts)
    if budget is None:
        return KNOCKOUT_TOKENS // experts
    # Rounded down to whole windows. Rounded up, the shares would not all fit into the budget.
    share = budget // experts
    return share - share % model.context_length
