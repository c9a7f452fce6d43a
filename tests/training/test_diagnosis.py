"""Each diagnosis on a run made sick in that way."""

import warnings

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from moe_lightning.analysis.health import RULES, Observation
from moe_lightning.cli import run
from moe_lightning.errors import SetupWarning
from moe_lightning.model.architecture import Architecture, MoEConfig, RouterConfig
from tests.callbacks import use
from tests.processes import Job
from tests.readers import curve, summary

ROUTER = "--model.arch.moe.router"
LONG, SHORT = "--trainer.max_steps=70", "--trainer.max_steps=40"
SICKNESSES = {
    "collapse": ([LONG, "--model.balancers.load.weight=-0.3", "--model.optim.lr=0.05"], "has collapsed"),
    "dead_experts": ([LONG, use("Shun", experts=1)], "2 of the model's 8"),
    "heavy_dropping": ([LONG, "--model.arch.moe.capacity_factor=0.6"], "capacity_factor"),
    "exploding_logits": ([SHORT, f"{ROUTER}.temperature=0.001"], "ZLoss"),
    "auxiliary_dominates": ([SHORT, "--model.balancers.load.weight=10"], "balancers.load.weight"),
    "no_router_gradient": (
        [SHORT, f"{ROUTER}.class_path=tests.analysis.routers.Detached", "--model.balancers.load=null"],
        "no gradient in layers 0, 1",
    ),
}


@pytest.fixture
def warned(recwarn):
    warnings.simplefilter("always", SetupWarning)
    return lambda: "\n".join(str(each.message) for each in recwarn if each.category is SetupWarning)


def diagnoses(folder):
    """The steps at which TensorBoard was told, by kind."""
    events = EventAccumulator(str(folder)).Reload()
    tags = [tag for tag in events.Tags()["tensors"] if tag.startswith("diagnosis/")]
    return {tag.split("/")[1]: [event.step for event in events.Tensors(tag)] for tag in tags}


@pytest.mark.parametrize("kind", SICKNESSES)
def test_a_sick_run_is_told_once_with_a_cure(fit_small, warned, kind):
    flags, words = SICKNESSES[kind]
    folder = fit_small("run", *flags)
    assert warned().count(words) == 1
    found = diagnoses(folder)
    assert len(found[kind]) == 1
    assert found.keys() <= {kind, "dead_experts" if kind == "collapse" else kind}
    assert curve(folder, "at_a_glance/6_diagnoses")[-1][1] == len(found)


def test_once_outlasts_a_resume_and_reaches_the_analysis(fit_small, warned, capsys):
    flags, words = SICKNESSES["auxiliary_dominates"]
    fit_small("run", *flags)
    folder = fit_small("run", *flags, "--trainer.max_steps=80")
    assert warned().count(words) == 1
    assert diagnoses(folder) == {"auxiliary_dominates": [30]}
    run(["analyze", str(folder), "--knockout_tokens=0"])
    assert "at step 30: the auxiliary term 'load'" in capsys.readouterr().out


def test_a_constant_weight_is_said_once_although_the_balancer_gives_a_gradient(fit_small, warned):
    folder = fit_small("run", SHORT, "--model.arch.moe.top_k=1", f"{ROUTER}.renormalize=true")
    assert warned().count("no gradient") == 1
    assert diagnoses(folder) == {"no_router_gradient": [0]}


@pytest.mark.parametrize(
    "flags",
    [
        [LONG, "--model.arch.zero_init_outputs=true", "--trainer.log_every_n_steps=1"],
        [SHORT, f"{ROUTER}.class_path=HashRouter"],
        [
            "--trainer.max_steps=3",
            "--model.arch.zero_init_outputs=true",
            "--model.balancers.load=null",
            use("Shun", experts=2),
        ],
    ],
    ids=["zero outputs", "nothing to learn", "too short to tell"],
)
def test_a_healthy_run_is_silent(fit_small, warned, flags):
    assert not diagnoses(fit_small("run", *flags))
    assert not warned()


@pytest.mark.slow
def test_a_healthy_run_is_silent_while_its_routers_are_young(tmp_path):
    stop = use("Signal", name="SIGTERM", step=120)  # not max_steps, which would change the schedule
    job = Job(tmp_path / "run", ["--config=characters", "--trainer.accelerator=cpu", stop])
    assert job.wait() == [143], job.output
    assert "warning" not in job.output and not diagnoses(job.folder)


def test_a_passing_spell_too_few_tokens_and_a_text_learned_by_heart_are_no_sickness():
    def found(*seen):
        return {rule.__name__ for rule in RULES if rule(seen, Architecture(n_layers=1))}

    def step(counts, size, loss):
        one = torch.ones(1)
        return Observation(
            torch.tensor([counts]).double(),
            50 * size * one,
            size * one,
            (1 - size) * one,
            loss,
            {"load": 5 * size + 0.01},
        )

    sick, well = step([400, 400, 0, 0, 0, 0, 0, 0], 1, loss=2), step([100] * 8, 0, loss=0.001)
    assert found(sick, sick) == set(SICKNESSES)
    assert not found(sick, well) and not found(well, sick) and not found(well)
    assert not found(step([4, 4, 0, 0, 0, 0, 0, 0], 0, loss=2))


def test_a_router_that_zeroes_its_weights_gets_true_figures_and_is_told_how(fit_small, warned):
    zeroing = f"{ROUTER}.class_path=tests.analysis.routers.Zeroing"
    folder = fit_small("run", SHORT, zeroing, "--model.arch.moe.top_k=4")
    found = summary(folder)
    assert found["dead_experts"] >= 2 and found["max_violation"] >= 1 / 3
    assert found["experts_per_token"] < 3 and found["active_parameters"] < found["total_parameters"]
    assert warned().count("Return -1 from `select`") == 1


def test_collapse_is_judged_by_the_experts_that_tokens_take_and_not_by_the_cap():
    def found(counts, mean):
        seen = Observation(
            torch.tensor([counts]).double(), torch.ones(1), experts_per_token=torch.tensor([mean])
        )
        arch = Architecture(n_layers=1, moe=MoEConfig(4, 4, router=RouterConfig("ReLURouter")))
        return {rule.__name__ for rule in RULES if rule([seen], arch)}

    assert found([900, 20, 20, 20], 1.0) == {"collapse"}
    assert found([300, 250, 200, 250], 1.0) == set()
    assert found([1, 1, 1, 1], 0.01) == {"idle_layer"}


def test_a_balancer_may_have_no_term_during_its_warm_up(fit_small, warned):
    folder = fit_small("run", SHORT, "--model.balancers.late=tests.own.WarmingUp")
    assert summary(folder)["steps"] == 40
    assert diagnoses(folder)["auxiliary_dominates"] == [40]
