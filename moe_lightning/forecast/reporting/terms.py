"""The words of a forecast's page that a newcomer may not know."""

from moe_lightning.report.terms import Term

GLOSSARY = [
    Term(
        "family", "One kind of model at all its sizes, such as the MoE or its dense twin.", "famil(?:y|ies)"
    ),
    Term("active parameters", "Those that one token uses. An MoE has more in total.", "active"),
    Term(
        "leverage",
        "The budget that the baseline's best model needs for the same loss, over the budget given. "
        "2 means twice as much.",
    ),
    Term("FLOPs", "The arithmetic that training takes, in floating-point operations."),
    Term("ladder", "The small runs from which the forecast is made."),
    Term("reach", "A run's FLOPs over those of the largest run that its forecast rests on."),
    Term("law", "A formula for the loss by size and tokens, which is fitted to a family's runs."),
    Term("backtest", "Forecasts of the larger runs from the smaller ones, set beside their real losses."),
    Term("scatter", "The typical distance of the runs from their law."),
    Term("error", "The forecast over the real loss, minus 1. Below zero, the forecast was too hopeful."),
]
