"""The parts of a gain, their shares and their words, on losses that are made up."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from moe_lightning.study.design.arms import Controls
from moe_lightning.study.why.explaining import split_gain
from moe_lightning.study.why.gains import fieller_interval, gain_of, share_of
from moe_lightning.study.why.sections import why_sections
from moe_lightning.study.why.wording import why_sentences
from moe_lightning.study.why_results import Explanation, WhyResults

CONTROLS = Controls("moe", "dense", "lookup", "hash")
SEED_EFFECT = np.array([0.3, -0.1, -0.2])  # shared by all arms, so pairing takes it out
NOISE = np.array([[0, 0, 0], [1, 0, -1], [0, 1, -1], [-1, 1, 0]])


def losses_of(means, noise=0.001, seeds=3):
    """`means` are those of dense, lookup, hash and moe."""
    rows = np.array(means)[:, None] + SEED_EFFECT + noise * NOISE
    return dict(zip(CONTROLS.in_order, rows[:, :seeds], strict=True))


def report_of(losses):
    explanation = Explanation(
        **vars(CONTROLS),
        unit="nats per token",
        lookup_rows=4624,
        lookup_order=2,
        moe_has_table=False,
        learns_router=True,
        gain=gain_of(losses["dense"] - losses["moe"]),
        parts=split_gain(CONTROLS, losses),
        over_controls={name: gain_of(losses[name] - losses["moe"]) for name in ("lookup", "hash")},
        by_token=None,
        missing="there are no checkpoints",
    )
    results = SimpleNamespace(why=WhyResults([], [explanation]))
    causes, _ = why_sections(results)
    return why_sentences(results)[0], causes


def test_the_parts_add_up_and_their_intervals_are_scipys_paired_ones():
    losses = losses_of([3.0, 2.95, 2.92, 2.9])
    parts = split_gain(CONTROLS, losses)
    assert [part.gain.mean for part in parts] == pytest.approx([0.05, 0.03, 0.02])
    assert [part.share.mean for part in parts] == pytest.approx([0.5, 0.3, 0.2])
    for part in parts:
        expected = stats.ttest_rel(losses[part.before], losses[part.after]).confidence_interval()
        assert part.gain.interval == pytest.approx(tuple(expected))


def test_an_moe_under_a_hash_has_no_part_for_its_router():
    parts = split_gain(Controls("hash", "dense", "lookup", "hash"), losses_of([3.0, 2.95, 2.92, 2.9]))
    assert [(part.cause, part.after) for part in parts] == [("parameters", "lookup"), ("experts", "hash")]


def test_a_shares_interval_ends_where_a_t_test_begins_to_refuse_it():
    part = np.array([0.031, 0.022, 0.027, 0.035])
    whole = np.array([0.050, 0.046, 0.058, 0.061])
    for end in fieller_interval(part, whole):
        assert stats.ttest_1samp(part - end * whole, 0).pvalue == pytest.approx(0.05)


def test_a_share_is_seldom_stated_wrongly_and_seldom_where_there_is_no_gain():
    generator = np.random.default_rng(0)

    def shares(part, whole):
        studies = generator.normal([[part], [whole]], 0.005, (200, 2, 3))
        return [share for each in studies if (share := share_of(*each))]

    stated = shares(0.03, 0.06)
    assert len(stated) > 150
    assert sum(not share.interval[0] < 0.5 < share.interval[1] for share in stated) <= 16
    assert len(shares(0.03, 0.0)) <= 5


def test_the_words_say_when_a_part_is_more_than_the_whole_and_the_others_cost():
    sentence, section = report_of(losses_of([3.44, 3.16, 3.36, 3.39]))
    assert sentence == (
        "Why moe gains 0.0500 nats per token over dense at equal tokens: having more parameters to look "
        "things up in gains 0.2800 (0.2775 to 0.2825); making experts of them costs 0.2000 (0.1975 to "
        "0.2025); learning the router costs 0.0300 (0.0275 to 0.0325). moe loses to the dense twin with a "
        "lookup table and the same experts under a hash."
    )
    assert "more than the whole gain: 560%" in section.statements[0]
    assert "takes from the gain" in section.statements[1]
    assert [row[1] for row in section.table.rows] == ["-0.2800", "+0.2000", "+0.0300", "-0.0500"]


@pytest.mark.parametrize(
    ("losses", "words"),
    [
        (losses_of([3.0, 2.9, 3.0, 3.05]), "moe loses to dense, so there is no gain"),
        (losses_of([3.0, 2.9, 3.0, 2.999]), "moe has no clear gain over dense"),
        (losses_of([3.0, 2.9, 3.0, 2.95], seeds=1), "One seed"),
        (losses_of([3.0, 2.99, 2.98, 2.97], noise=0.01), "too much to fix"),
    ],
)
def test_no_share_is_given_that_the_seeds_do_not_fix(losses, words):
    _, section = report_of(losses)
    assert words in " ".join(section.points)
    assert "share of the gain" not in section.table.header
    assert "%" not in " ".join(section.statements)
