"""Whether plans are the best sizes: it trains each at 1.5 times and two thirds of its parameters.

    python benchmarks/forecast_neighbours.py [the flags of `forecast`, with a --budget in FLOPs]

Run `forecast --verify` with those flags first. The runs go into `neighbours/`, beside its `verify/`.
"""

import math
import sys

from moe_lightning.commands.forecast import add_ladder_flags
from moe_lightning.forecast.from_ladder import ForecastJob, LadderSettings
from moe_lightning.forecast.ladder.runs import unwatched
from moe_lightning.forecast.ladder.scaling import can_take
from moe_lightning.forecast.question import Question
from moe_lightning.forecast.reporting.files import VERIFIED_DATA
from moe_lightning.forecast.results import read_forecast
from moe_lightning.launch.planned import PlannedRun
from moe_lightning.runs.command_line import read_arguments
from moe_lightning.study.design.request import read_request
from moe_lightning.study.running.runs import seed_run
from moe_lightning.study.running.training import scratch_folder

FACTORS = 2 / 3, 1.5


def neighbour(job: ForecastJob, name: str, parameters: float, width: int, flops: float) -> PlannedRun:
    """The run of so many FLOPs that is nearest to so many parameters."""
    ladder = job.ladder
    arm = ladder.arms[name]
    models = [ladder.model_at(arm, each) for each in range(width // 2, 2 * width) if can_take(arm.arch, each)]
    model = min(models, key=lambda each: abs(math.log(each.active_parameters / parameters)))
    sized = ladder.arm_at(arm, model.width, flops / model.flops_per_token)
    folder = job.folder / "neighbours" / arm.folder_name / f"width-{model.width}"
    return unwatched(seed_run(sized, ladder.study.seeds[0], folder))


def main() -> None:
    arguments = read_arguments(sys.argv[1:], studies=True, verb="forecast")
    request = read_request(arguments, "forecast", __doc__, add_ladder_flags)
    flags = request.setup.flags
    question = Question.parse(flags.budget, flags.max_parameters, flags.flops_per_second)
    settings = LadderSettings(flags.reach, flags.widths, flags.tokens, flags.experts)
    with scratch_folder() as scratch:
        job = ForecastJob(request, settings, question, scratch, dry_run=False)
        for name, plan in read_forecast(job.folder / VERIFIED_DATA).plans.items():
            for factor in FACTORS:
                run = neighbour(job, name, factor * plan.active_parameters, plan.width, plan.flops)
                list(job.launcher.train(lambda run=run: [run]))
                print(
                    f"{name} at width {run.config.arch.d_model}, "
                    f"{run.summary['active_parameters'] / plan.active_parameters:.2f} times the plan: "
                    f"{run.loss:.4f}. The plan's is {plan.measured_val_loss / run.loss - 1:+.1%} from that",
                    flush=True,
                )


if __name__ == "__main__":
    main()
