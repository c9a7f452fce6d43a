"""What each TensorBoard tag means, and what is healthy. docs/reference/tensorboard.md has the same rows."""

import re
from typing import NamedTuple

from moe_lightning.analysis.health import HEAVY_DROPPING, LARGE_LOGIT


class Tag(NamedTuple):
    name: str  # N stands for a block's index, and NAME for any name
    meaning: str
    healthy: str

    def matches(self, tag: str) -> bool:
        pattern = re.escape(self.name).replace("NAME", ".+").replace("_N", r"_\d+")
        return re.fullmatch(pattern, tag, re.DOTALL) is not None


# TensorBoard opens on the tags that sort first, so these are numbered, in a group that comes before `aux`.
AT_A_GLANCE = (
    Tag("at_a_glance/1_train_loss", "The loss on the step's training text, in nats per token", "It falls"),
    Tag("at_a_glance/2_val_loss", "The loss on held-out text, in nats per token", "It falls"),
    Tag(
        "at_a_glance/3_max_violation",
        "How far the busiest expert of any layer is above the mean load. 1 is twice the mean",
        "It falls towards 0",
    ),
    Tag(
        "at_a_glance/4_dead_experts",
        "The experts of all layers that got no token in this step",
        "0 after the first steps",
    ),
    Tag(
        "at_a_glance/5_churn",
        "The share of fixed tokens' experts that changed since the last validation, averaged over layers",
        "It falls as routing settles",
    ),
    Tag("at_a_glance/6_diagnoses", "The number of warnings about routing. The Text tab has them", "0"),
)

AT_LOGGED_STEPS = (
    Tag("train/loss", "The language-model loss alone, in nats per token", "It falls, with no lasting spike"),
    Tag(
        "train/objective",
        "What is minimised: the language-model loss plus the weighted auxiliary terms",
        "Close to the loss",
    ),
    Tag(
        "aux/NAME_weighted",
        "A balancer's term times its weight, as it enters the objective",
        "Far smaller than the loss",
    ),
    Tag(
        "aux/NAME",
        "A balancer's term before its weight, averaged over layers",
        "It falls or stays level",
    ),
    Tag(
        "optim/grad_norm",
        "The norm of the whole gradient, before clipping",
        "It settles. Spikes or steady growth point to a learning rate that is too high",
    ),
    Tag(
        "optim/lr",
        "The learning rate of the weights that have no rate of their own",
        "It follows the schedule",
    ),
    Tag(
        "optim/NAME_lr",
        "The learning rate of Muon, the routers, the embedding or the head, where that has its own",
        "It follows the schedule",
    ),
    Tag(
        "perf/tokens_per_second",
        "The speed since the previous logged step, without validation and checkpoints",
        "Level after the first steps",
    ),
    Tag("perf/flops_per_second", "The model's useful arithmetic, in FLOP/s", "Level after the first steps"),
    Tag(
        "perf/utilization",
        "The model's FLOP/s as a share of what the device reaches in a large matrix product",
        "Higher is better. If it is low on a GPU, raise the batch size or the width",
    ),
    Tag(
        "expert_usage/layer_N",
        "Each expert's assignments in a step, averaged over the steps since the previous histogram",
        "About level, with no gap",
    ),
    Tag(
        "max_violation/layer_N",
        "The busiest expert's load in this step over the mean load, minus 1",
        "It falls towards 0. A small batch keeps it higher by chance",
    ),
    Tag(
        "experts_per_token/layer_N",
        "The mean number of experts that a token took",
        "It equals top_k, or settles above 0 if the router chooses the number",
    ),
    Tag("dead_experts/layer_N", "The experts that got no token in this step", "0 after the first steps"),
    Tag(
        "dropped_tokens/layer_N",
        "The share of assignments that found their expert full",
        f"Under {HEAVY_DROPPING:.0%}. It is 0 without a capacity_factor",
    ),
    Tag(
        "router_entropy/layer_N",
        "The mean entropy of a token's router probabilities, in nats. The most is ln(experts)",
        "It falls as the router learns, and stays above 0",
    ),
    Tag(
        "largest_logit/layer_N",
        "The mean over tokens of the largest absolute router logit",
        f"It levels off under {LARGE_LOGIT:g}",
    ),
    Tag(
        "router_grad_norm/layer_N",
        "The norm of the router's gradient, before clipping",
        "Above 0, or the router does not learn",
    ),
)

AT_VALIDATIONS = (
    Tag(
        "val/loss",
        "The loss on held-out text in nats per token, with no auxiliary term",
        "It falls. If it rises while the training loss falls, the model is memorising its text",
    ),
    Tag("val/perplexity", "The exponential of the validation loss", "It falls"),
    Tag(
        "val/bits_per_byte",
        "The validation loss in bits per byte of text, which compares between tokenizers",
        "It falls",
    ),
    Tag(
        "val_by_source/NAME",
        "The validation loss on one source of a mix",
        "It falls. A small source with a large weight is the first to rise",
    ),
    Tag(
        "val/max_violation",
        "How far the busiest expert of any layer is above the mean load, on held-out text",
        "It falls towards 0",
    ),
    Tag("val/dead_experts", "The experts of all layers that got no held-out token", "0"),
    Tag(
        "val/experts_per_token",
        "The mean number of experts that a held-out token took, averaged over layers",
        "About the same as in training",
    ),
    Tag(
        "expert_usage/heat_map",
        "Each expert's share of the held-out assignments, with a row for each layer",
        "Every cell is near the colour of an even load, 1",
    ),
    Tag("sample", "A held-out prompt, and what the model writes after it", "It comes to resemble the text"),
)

OF_THE_PROBE = (
    Tag(
        "churn/layer_N",
        "The share of chosen experts that the previous probe did not choose for the same token",
        "It falls as routing settles",
    ),
    Tag(
        "expert_similarity/layer_N",
        "The mean cosine of two different experts' outputs for the same tokens",
        "Well under 1, which would make them copies. After upcycling it starts at 1",
    ),
    Tag(
        "probe/usage_over_time",
        "For each layer, each expert's load at each probe",
        "The loads settle near 1, and no row fades to 0",
    ),
    Tag(
        "probe/co_activation",
        "For each layer, the share of the row's tokens that also chose the column's expert",
        "No pair is near 1 both ways, as two experts that act as one would be",
    ),
    Tag(
        "probe/similarity",
        "For each layer, the cosine of each two experts' outputs for the same tokens",
        "No pair is near 1",
    ),
    Tag(
        "typical_tokens/layer_N",
        "Each expert's most typical tokens, with the share of their occurrences that chose it",
        "Every expert has some, and they differ between experts",
    ),
)

OF_DIAGNOSES = (Tag("diagnosis/NAME", "A warning about routing, with its likely cure", "There is none"),)

TAGS = (*AT_A_GLANCE, *AT_LOGGED_STEPS, *AT_VALIDATIONS, *OF_THE_PROBE, *OF_DIAGNOSES)


def glance_tag(name: str) -> str:
    """The numbered tag of a figure on the first screen, such as `val_loss`."""
    return next(tag.name for tag in AT_A_GLANCE if tag.name.endswith(f"_{name}"))


def description_of(tag: str) -> str:
    """The Markdown that TensorBoard shows beside a card's title. It is empty for a tag of the user's."""
    for known in TAGS:
        if known.matches(tag):
            return f"{known.meaning}.\n\n**Healthy:** {known.healthy}."
    return ""
