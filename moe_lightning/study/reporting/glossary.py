"""The terms of a study's report. Each is explained under the first section that uses it."""

from moe_lightning.report.terms import Term

GLOSSARY = (
    Term(
        "MoE",
        "a mixture of experts. A router sends each token to a few of a layer's small networks.",
        "MoEs?(?!-)",
    ),
    Term(
        "arm", "one of the models that are compared. The baseline is the arm that the others are set against."
    ),
    Term(
        "seed",
        "the number that fixes a run's first weights and the order of its text. Each arm has one run a seed.",
    ),
    Term(
        "nats per token",
        "the unit of the validation loss, which measures how badly a model predicts text that was kept out "
        "of training. With a loss that is 0.01 lower, it finds the right token about 1% more likely.",
    ),
    Term(
        "bits per byte",
        "the loss on the validation text, in bits for each of its bytes. Unlike a loss for each token, it "
        "means the same under every tokenizer.",
        "bits per byte|bits/byte",
    ),
    Term(
        "95% interval",
        "the range of true differences that agree with these seeds, on this validation text. It is drawn as "
        "a bar, with a dot for the mean and a tick for each seed. An arm wins if all of it is below zero, "
        "and loses if all is above. Otherwise we cannot tell, which does not show that the two are equal.",
    ),
    Term("unpaired", "the two arms ran on different seeds, so their runs are compared as groups."),
    Term("at equal tokens", "both trained on as many tokens. This says which makes more of its data."),
    Term("at equal bytes", "both trained on as much text, however their tokenizers cut it."),
    Term("at equal FLOPs", "the baseline was trained again, for as much arithmetic as the arm took."),
    Term("at equal time", "the baseline was trained again, for as long as the arm took on this machine."),
    Term("price", "the measured time of one training step.", "price[sd]?"),
    Term(
        "diverged",
        "the loss or a weight became infinite or undefined, and the run stopped.",
        "diverge(d|nce)",
    ),
    Term("FLOPs", "floating-point operations, a count of arithmetic that does not depend on the machine."),
    Term(
        "top k of n, hidden h",
        "each token visits k of a layer's n experts. h is the inner width of an expert, or of a dense layer.",
        r"hidden \d+",
    ),
    Term(
        "active parameters",
        "those that one token uses. The total also counts the experts that it skips.",
        "active",
    ),
    Term("experts/token", "how many experts a token took, on average over the validation text."),
    Term("rounds", "how often the arms took turns while their steps were timed."),
    Term("rate", "the learning rate, which is muon_lr under Muon and otherwise lr."),
    Term("peak MiB", "the most memory that a run held, in mebibytes."),
    Term(
        "max violation",
        "the busiest expert's load over an even load, minus 1, in the worst layer. 0 is even.",
    ),
    Term("dead experts", "experts that no token of the validation text chose, counted over all layers."),
    Term("back end", "the code that computed the experts."),
    Term("precision", "the number format of the arithmetic, as Lightning names it."),
    Term("GFLOP/s", "billions of floating-point operations a second."),
    Term("trial", "one choice of the tuned settings. Every arm tries each, and keeps its best."),
    Term("kernels", "the low-level routines that did the arithmetic: torch's, or ours for that kind of CPU."),
)
