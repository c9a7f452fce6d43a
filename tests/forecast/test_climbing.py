"""Ladders that climb, with known laws in place of training and a formula in place of the device."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

from moe_lightning.errors import UserError
from moe_lightning.forecast.from_ladder import gather_ladder
from moe_lightning.forecast.ladder import runs, step_prices
from moe_lightning.forecast.ladder.climbing import Climb
from moe_lightning.forecast.ladder.forecasting import priced_forecast
from moe_lightning.forecast.ladder.runs import Ladder
from moe_lightning.forecast.ladder.stages import Stages
from moe_lightning.forecast.question import Budget, Question
from moe_lightning.forecast.reporting.answer import verdict_section
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.launch.prices import Price
from moe_lightning.launch.turns import Timing
from moe_lightning.model.accounting import measure
from tests.forecast.laws import DENSE, MOE

LAWS = {"dense": DENSE, "moe": MOE}
SIZES = {}


def size_of(arch, experts_per_token=None):
    """Counting a model's parameters takes longer than all else here."""
    key = (repr(arch), experts_per_token)
    if key not in SIZES:
        SIZES[key] = measure(arch, experts_per_token)
    return SIZES[key]


class Simulation:
    def __init__(self, study, folder, monkeypatch):
        self.study = self.with_corpus(study, None)
        self.folder = folder
        self.summaries = {}
        self.stage_files_before = {}  # by run
        self.laws = dict(LAWS)
        self.further = {}  # in every summary
        self.step_seconds = lambda flops: 0.004 + flops / 4e10
        monkeypatch.setattr(PlannedRun, "summary", property(lambda run: self.summaries.get(run.path)))
        monkeypatch.setattr(PlannedRun, "has_finished", property(lambda run: run.path in self.summaries))
        monkeypatch.setattr(step_prices, "price_steps", self.price_steps)
        monkeypatch.setattr(runs, "measure", size_of)

    @staticmethod
    def with_corpus(study, tokens):
        arms = [replace(arm, text=replace(arm.text, corpus_tokens=tokens)) for arm in study.arms]
        return replace(study, arms=arms, baseline=arms[1])

    def seconds_of_a_step(self, config):
        return self.step_seconds(size_of(config.arch).flops_per_token * config.data.batch_size * 128)

    def price_steps(self, launcher, timed, file, timing):
        return {name: Price(self.seconds_of_a_step(run.config), 1, (1, 1), 1) for name, run in timed.items()}

    def train(self):
        for run in self.ladder.known():
            if run.has_finished:
                continue
            size = size_of(run.config.arch, self.further.get("experts_per_token"))
            tokens = run.steps * run.config.data.batch_size * 128
            noise = np.random.default_rng([run.seed, tokens, size.total_parameters]).normal(0, 0.003)
            self.stage_files_before[run.path] = len(list(self.folder.glob("stage-*.json")))
            self.summaries[run.path] = {
                **size._asdict(),
                "tokens": tokens,
                "val_loss": self.laws[run.arm].loss(size.active_parameters, tokens) * math.exp(noise),
                "bypassed_fast_paths": {},
                **self.further,
            }

    def lay_out(self, budget, reach=None):
        self.ladder = Ladder(self.study, self.folder)
        self.prices = step_prices.StepPrices(self.ladder, self.folder, None, Timing(), 1, None)
        self.stages = Stages(self.ladder, self.prices)
        if budget.unit == "seconds":
            self.stages.time_the_device()
        return self.stages.outline(budget, reach)

    def climb(self, budget, limit=None):
        question = Question(Budget.parse(budget), limit)
        outline = self.lay_out(question.budget)
        climb = Climb(self.stages, outline, question, self.folder, self.train)
        climb.run()
        forecast = priced_forecast(self.ladder, self.prices, question, climb.held_out)
        return gather_ladder(forecast, self.prices, outline, command="forecast")

    def true_losses(self, name, cost_of, budget):
        """By width, for all widths. `cost_of` takes the family at a size."""
        arm = self.ladder.arms[name]
        losses = {}
        for model in self.ladder.candidates(arm):
            tokens = 1e6
            for _ in range(12):
                tokens *= budget / cost_of(model, tokens, arm)
            losses[model.width] = self.laws[name].loss(model.active_parameters, tokens)
        return losses


@pytest.fixture
def simulation(study, tmp_path, monkeypatch):
    return Simulation(study, tmp_path, monkeypatch)


def flops_of(model, tokens, _):
    return model.flops_per_token * tokens


def test_a_climb_brackets_the_best_sizes_plans_well_and_costs_at_most_half_the_budget(simulation):
    results = simulation.climb("1e13")
    assert results.ladder.stages == [3.2e10, 1e11, 3.2e11, 1e12]
    assert 0.4 < results.ladder.share_of_budget <= 0.505
    assert results.winner == "moe"
    for name, plan in results.plans.items():
        losses = simulation.true_losses(name, flops_of, 1e13)
        assert losses[plan.width] < 1.003 * min(losses.values())
        assert plan.val_loss == pytest.approx(losses[plan.width], rel=0.03)
        assert plan.interval[0] < losses[plan.width] < plan.interval[1]
        stage = [run for run in results.families[name].runs if 3e11 < run.flops < 4e11]
        stage.sort(key=lambda run: run.active_parameters)
        assert min(stage, key=lambda run: run.val_loss) not in (stage[0], stage[-1])

    # The backtest is what was written down before each stage, and a second climb finds all its runs there.
    written = json.loads((simulation.folder / "stage-4.json").read_bytes())["runs"]
    assert results.families["moe"].backtest.runs[-1].predicted == written[0]["val_loss"]
    largest = max(simulation.summaries, key=lambda path: runs.flops_of(simulation.summaries[path]))
    assert simulation.stage_files_before[largest] == len(list(simulation.folder.glob("stage-*.json"))) == 2
    trained = len(simulation.summaries)
    assert simulation.climb("1e13") == results and len(simulation.summaries) == trained


def test_a_climb_finds_a_best_size_far_from_its_first_guess(simulation):
    simulation.laws = {name: replace(law, A=law.A * 3) for name, law in LAWS.items()}
    plan = simulation.climb("2e13").plans["dense"]
    losses = simulation.true_losses("dense", flops_of, 2e13)
    assert plan.tokens < 5 * plan.active_parameters
    assert losses[plan.width] < 1.01 * min(losses.values())


def test_a_budget_of_100_times_the_largest_run_spends_a_tenth_and_some_of_that_on_seeds(simulation):
    results = simulation.climb("1e15")
    assert results.ladder.stages[-1] == 1e13
    assert 0.08 < results.ladder.share_of_budget <= 0.101
    assert any(rung.seeds > 1 for rung in results.ladder.rungs)
    assert results.plans["dense"].width > 128


def test_a_budget_in_time_pays_a_fixed_cost_for_each_step(simulation):
    """A card on which a small step costs as much as a far larger one."""

    def seconds_of(model, tokens, arm):
        tokens_per_step = simulation.ladder.batch_rules[arm.name].tokens_per_step(tokens)
        return tokens / tokens_per_step * simulation.step_seconds(model.flops_per_token * tokens_per_step)

    simulation.step_seconds = lambda flops: 0.005 + flops / 2e13
    results = simulation.climb("5min")
    assert results.ladder.share_of_budget <= 0.5
    for name, plan in results.plans.items():
        losses = simulation.true_losses(name, seconds_of, 300)
        assert losses[plan.width] < 1.005 * min(losses.values())
        model = simulation.ladder.model_at(simulation.ladder.arms[name], plan.width)
        assert seconds_of(model, plan.tokens, simulation.ladder.arms[name]) == pytest.approx(300, rel=0.02)


def test_five_minutes_on_a_cpu_buy_a_ladder_of_at_most_half_that(simulation):
    outline = simulation.lay_out(Budget.parse("5min"))
    assert 60 < simulation.stages.cost(outline.rungs, "seconds") <= outline.allowance.amount == 150


def test_a_router_that_takes_fewer_experts_than_planned_is_planned_as_it_was_measured(simulation):
    simulation.further = {"experts_per_token": 1.04}
    plan = simulation.climb("1e13").plans["moe"]
    arch = simulation.ladder.arm_at(simulation.ladder.arms["moe"], plan.width, plan.tokens).arch
    assert plan.active_parameters == measure(arch, 1.04).active_parameters
    assert plan.tokens * measure(arch, 1.04).flops_per_token == pytest.approx(1e13, rel=1e-3)


def test_a_limit_on_parameters_has_the_ladder_try_the_ratio_that_the_plan_needs(simulation):
    plan = simulation.climb("3e13", limit=2.6e5).plans["moe"]
    assert plan.total_parameters <= 2.6e5 and plan.held_back_by is None


def test_a_plan_counts_its_repeats_and_stops_at_four_passes(simulation):
    simulation.study = simulation.with_corpus(simulation.study, 1_000_000)
    results = simulation.climb("1e13")
    assert all(1 < plan.passes <= 4 for plan in results.plans.values())
    assert any("passes over the data, which the law counts as" in caveat for caveat in results.caveats)
    with pytest.raises(UserError, match="needs more data"):
        simulation.lay_out(Budget(1e16, "flops"))
    with pytest.raises(UserError, match="too small to climb to"):
        simulation.lay_out(Budget(1e10, "flops"))


@pytest.mark.parametrize(("filling_work", "is_idle"), [(1e11, True), (1e6, False)])
def test_a_plan_that_leaves_the_card_idle_gets_no_verdict_on_time(simulation, filling_work, is_idle):
    simulation.further = {"launch_bound": True}
    train = simulation.train

    def train_on_a_large_card():
        train()
        for summary in simulation.summaries.values():
            summary["filling_batch_size"] = filling_work / summary["flops_per_token"]

    simulation.train = train_on_a_large_card
    results = simulation.climb("10min")
    assert (results.comparisons["moe"].verdict is None) == is_idle
    assert ("No verdict on time" in verdict_section(results).points[0]) == is_idle
    if is_idle:
        assert results.winner is None
        assert results.plans["moe"].filling_size.width > results.plans["moe"].width
