"""Is the router just a hash? Its routes are replaced by a fixed table on the token, fitted on other text.

The analysed text is cut into parts, and each part gets the table that is fitted on all the others. So no
table has seen the text that it routes, and fitting takes no pass of its own.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_lightning.analysis.interventions import replaying, shuffled
from moe_lightning.analysis.recording import Overrule, Recording, losses, record
from moe_lightning.analysis.routed_model import RoutedModel, Routes
from moe_lightning.analysis.token_table import LayerRoutes, in_order_of, overlap, table_routes
from moe_lightning.analysis.windows import Windows, padded
from moe_lightning.progress import Progress, no_progress

PARTS = 16
PLANTING_STRIDE = 4  # unseen tokens are planted this far apart, so that most of their context is real text


class TableTrial(NamedTuple):
    """What became of the scored text under the tables."""

    losses: Tensor  # [scored targets]
    losses_but_first: Tensor  # the same, with each window's first token left to the routers
    losses_but_first_and_unseen: Tensor  # and with the unseen tokens left to them too
    is_unseen: Tensor  # [tokens]: whether the other text lacks the token
    windows: Tensor  # [scored targets]: the number of each one's window


class TokenTables:
    """The tables of all parts of a text of two windows or more, from its recording."""

    def __init__(self, model: RoutedModel, windows: Windows, learned: Recording) -> None:
        self.model = model
        self.learned = learned
        self.num_experts = max(model.expert_counts)
        count = len(windows.input_ids)
        self.part_of_window = torch.arange(count) * min(PARTS, count) // count
        self.token_ids = windows.token_ids
        self.parts = windows.for_each_token(self.part_of_window)
        self.is_unseen = self._unseen(self.token_ids, self.parts)

    @property
    def fitted_tokens(self) -> int:
        """The fewest that any of the tables is fitted on."""
        return len(self.parts) - int(self.parts.bincount().max())

    def _unseen(self, token_ids: Tensor, parts: Tensor) -> Tensor:
        """[tokens]: whether no other part has the token."""
        is_unseen = torch.empty(len(token_ids), dtype=torch.bool)
        for part in parts.unique():
            own = parts == part
            is_unseen[own] = ~torch.isin(token_ids[own], self.token_ids[self.parts != part])
        return is_unseen

    def _look_up(self, recorded: LayerRoutes, token_ids: Tensor, parts: Tensor) -> LayerRoutes:
        """One layer's routes for these tokens, each from the table that has not seen its part."""
        found = LayerRoutes._make(field.new_empty(len(token_ids), *field.shape[1:]) for field in recorded)
        for part in parts.unique():
            own = parts == part
            others = self.parts != part
            routes = table_routes(
                self.token_ids[others], recorded.at(others), token_ids[own], self.num_experts
            )
            for field, values in zip(found, routes, strict=True):
                field[own] = values
        return found

    def _explained(self, recording: Recording) -> list[float]:
        is_seen = ~self.is_unseen
        shares = []
        for layer in range(len(self.model.layers)):
            recorded = _routes_of(recording).at(layer)
            from_table = self._look_up(recorded, self.token_ids, self.parts)
            shares.append(overlap(from_table.experts[is_seen], recorded.experts[is_seen]))
        return shares

    def explained(self) -> list[float]:
        """For each layer, the share of its choices that the tables make too, over the tokens they know."""
        return self._explained(self.learned)

    def explained_by_chance(self, seed: int) -> list[float]:
        """The same with the routes shuffled among tokens, which leaves a table only the uneven loads."""
        return self._explained(shuffled(self.learned, seed))

    def _planted(self, token_ids: Tensor, part: int) -> LayerRoutes:
        """[layers, tokens, ...]: the routes that unseen tokens take when put into the other parts' text."""
        distinct, places = token_ids.unique(return_inverse=True)
        # The text that follows the part comes first, since it is most likely of the same source.
        other_text = torch.cat([self.token_ids[self.parts > part], self.token_ids[self.parts < part]])
        text = other_text[torch.arange(PLANTING_STRIDE * len(distinct)) % len(other_text)]
        positions = torch.arange(PLANTING_STRIDE - 1, len(text), PLANTING_STRIDE)
        text[positions] = distinct
        rows = [row.tolist() for row in text.split(self.model.context_length)]
        routes = _routes_of(record(self.model, Windows(padded(rows))))
        return LayerRoutes._make(field[:, positions[places]] for field in routes)

    def trial(self, scored: Windows, learned: Recording, progress: Progress = no_progress) -> TableTrial:
        """`scored` are some or all of the text's windows, and `learned` is their recording."""
        assert scored.numbers is not None and scored.targets is not None
        token_ids = scored.token_ids
        parts = scored.for_each_token(self.part_of_window[scored.numbers])
        is_unseen = self._unseen(token_ids, parts)
        layers = []
        for layer, own_experts in enumerate(learned.experts):
            routes = self._look_up(_routes_of(self.learned).at(layer), token_ids, parts)
            layers.append(in_order_of(routes, own_experts))
        from_table = LayerRoutes._make(torch.stack(fields) for fields in zip(*layers, strict=True))
        for part in progress(parts[is_unseen].unique().tolist(), "routing unseen tokens"):
            lacking = is_unseen & (parts == part)
            for field, values in zip(from_table, self._planted(token_ids[lacking], part), strict=True):
                field[:, lacking] = values

        follow_table = replaying(learned._replace(**from_table._asdict()))
        with_table = losses(self.model, scored, follow_table, progress)
        # A large model may treat the first token in a way of its own, on which all later tokens rely.
        is_first = scored.is_first
        but_first = losses(self.model, scored, _except_for(is_first, follow_table), progress)
        but_both = but_first
        if is_unseen.any():
            but_both = losses(self.model, scored, _except_for(is_first | is_unseen, follow_table), progress)
        return TableTrial(with_table, but_first, but_both, is_unseen, (scored.targets >= 0).nonzero()[:, 0])


def _routes_of(recording: Recording) -> LayerRoutes:
    """Those of all layers, with the layer as their first dimension."""
    return LayerRoutes(recording.experts, recording.weights, recording.passthrough)


def _except_for(is_exempt: Tensor, overrule: Overrule) -> Overrule:
    """Leaves some tokens to their routers."""

    def overrule_others(layer: int, tokens: slice, routes: Routes) -> Routes:
        wanted = overrule(layer, tokens, routes)
        assert wanted is not None
        exempt = is_exempt[tokens]
        passthrough = wanted.passthrough
        if routes.passthrough is not None and passthrough is not None:
            passthrough = routes.passthrough.cpu().where(exempt, passthrough)
        return wanted._replace(
            experts=routes.experts.cpu().where(exempt[:, None], wanted.experts),
            weights=routes.weights.cpu().where(exempt[:, None], wanted.weights),
            passthrough=passthrough,
        )

    return overrule_others
