"""The parts of the GPU report. gpu_report.py runs each in a process of its own.

A part yields its findings one by one, so that those before a crash or the time limit are kept. A finding
whose `ok` is false fails the part. On a machine without a card they all run on the CPU.
"""

import contextlib
import io
import json
import platform
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import moe_lightning
from moe_lightning import Architecture, CausalLM, MoEConfig, cli
from moe_lightning.devices.cards import ask_driver, computes_fast, gpu_fault, unseen_card
from moe_lightning.kernels.backends import BACKENDS, unsupported_reason
from moe_lightning.quiet import hush_libraries
from moe_lightning.runs.checkpoint import Checkpoint

ROOT = Path(__file__).parents[1]
STORIES = Path("TinyStories_all_data.tar.gz")
REFERENCE_LOSS = 1.064  # of the program that stories_top1 reproduces, on TinyStories

# By precision: the dtype of the weights, that of the products, and the error allowed in a gradient.
PRECISIONS = {
    "32-true": (torch.float32, torch.float32, 1e-3),
    "bf16-mixed": (torch.float32, torch.bfloat16, 0.05),
    "16-mixed": (torch.float32, torch.float16, 0.02),
    "bf16-true": (torch.bfloat16, torch.bfloat16, 0.05),
}
LOSS_SCALE = 1024  # or float16 would round small gradients to zero
CONTINUED_TOLERANCE = 0.01  # in validation loss. A card may add up in another order each time

# As `bench --shapes` takes them, each with the GiB that a card must have for it.
SHAPES = {
    "128,128,8,2,4,8192,16,256": 0,
    "256,256,16,2,4,8192,16,512": 0,
    "512,512,16,2,4,16384,8,1024": 0,
    "768,1024,16,2,6,32000,8,1024": 20,
    "1536,1024,32,4,4,32000,8,2048": 70,
}
SMALL_SHAPE = "32,16,4,2,1,64,1,16"
SMALL_RUN = [
    "--model.arch.n_layers=1",
    "--model.arch.context_length=16",
    "--data.batch_size=2",
    "--data.val_tokens=64",
    "--trainer.max_steps=2",
    "--trainer.val_check_interval=1.0",
    "--monitor.pictures=false",
    "--monitor.sample_tokens=2",
    "--monitor.probe_tokens=0",
]

Finding = dict[str, Any]


@dataclass(frozen=True)
class Options:
    scratch: Path
    seconds: float  # after which the part is ended
    small: bool = False
    fit_flags: list[str] = field(default_factory=list)

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if has_card() else "cpu")

    def flags(self, *own: str) -> list[str]:
        """For a verb that trains."""
        small = SMALL_RUN if self.small else []
        return [f"--trainer.accelerator={self.device.type}", *own, *small, *self.fit_flags]


def has_card() -> bool:
    return gpu_fault() is None and torch.cuda.is_available()


def fit(folder: Path, *flags: str) -> dict[str, Any]:
    cli.run(["fit", *flags, f"--run_dir={folder}"])
    return json.loads((folder / "summary.json").read_text())


def printed_json(*argv: str) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.run([*argv, "--json"])
    return json.loads(printed.getvalue())


def machine(options: Options) -> Iterator[Finding]:
    cards = range(torch.cuda.device_count() if has_card() else 0)
    yield {
        "gpus": [torch.cuda.get_device_name(card) for card in cards],
        "fault": gpu_fault() or unseen_card(),
        "driver": ask_driver("driver_version")[:1],
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "moe_lightning": moe_lightning.__version__,
    }


def continued(options: Options) -> Iterator[Finding]:
    """A run that stops half way and continues, against one that does not stop."""
    steps = 2 if options.small else 60
    for optimizer in ("muon", "adamw"):
        flags = options.flags(
            "--config=characters",
            f"--model.optim.name={optimizer}",
            "--model.optim.lr=0.003",
            "--model.optim.schedule=constant",  # so that the length of the first attempt changes no rate
            "--model.optim.warmup_steps=0",
        )
        whole_run = options.scratch / f"{optimizer}-whole"
        halved_run = options.scratch / f"{optimizer}-halved"
        whole = fit(whole_run, *flags, f"--trainer.max_steps={steps}")
        fit(halved_run, *flags, f"--trainer.max_steps={steps // 2}")
        halved = fit(halved_run, *flags, f"--trainer.max_steps={steps}")
        expected = Checkpoint(whole_run).state_dict()
        found = Checkpoint(halved_run).state_dict()
        yield {
            "ok": abs(whole["val_loss"] - halved["val_loss"]) <= CONTINUED_TOLERANCE,
            "optimizer": optimizer,
            **{name: halved[name] for name in ("precision", "backend", "val_loss")},
            "val_loss_without_stopping": whole["val_loss"],
            "same_bits": all(torch.equal(found[name], expected[name]) for name in expected),
        }


def reference(options: Options) -> Iterator[Finding]:
    """The loss and gradients in each precision and back end, against plain float32 code on the CPU."""
    width = 32 if options.small else 256
    # Every token visits every expert but the last two, so that rounding can tip no choice.
    moe = MoEConfig(num_experts=6, top_k=4)
    arch = Architecture(
        vocab_size=512, d_model=width, n_layers=2, context_length=width, d_ff=4 * width, moe=moe
    )
    ids = torch.randint(512, (4, width + 1), generator=torch.Generator().manual_seed(0))
    expected = loss_and_gradients(arch, ids, "reference", torch.device("cpu"), "32-true")
    networks = CausalLM(arch, seed=0).moe_layers()[0].experts.weights()
    device = options.device
    for precision, (_, dtype, tolerance) in PRECISIONS.items():
        for backend in BACKENDS:
            case = {"precision": precision, "backend": backend}
            reason = unsupported_reason(backend, device, dtype, networks)
            if device.type == "cuda" and not computes_fast(dtype, device):
                reason = "needs a card with bfloat16"
            if reason is not None:
                yield {**case, "left_out": f"it {reason}"}
                continue
            try:
                found = loss_and_gradients(arch, ids, backend, device, precision)
            except Exception as error:  # Triton's compiler has classes of its own
                yield {"ok": False, **case, "error": repr(error)}
                continue
            errors = {name: relative_error(found[name], expected[name]) for name in expected}
            worst = max(errors, key=errors.__getitem__)
            yield {"ok": errors[worst] <= tolerance, **case, "worst": worst, "relative_error": errors[worst]}


def loss_and_gradients(
    arch: Architecture, ids: Tensor, backend: str, device: torch.device, precision: str
) -> dict[str, Tensor]:
    stored, computed, _ = PRECISIONS[precision]
    model = CausalLM(arch, backend, seed=0).to(device, stored)
    for layer in model.moe_layers():
        layer.router.selection_bias[-2:] = -10
    ids = ids.to(device)
    is_mixed = stored != computed
    with torch.autocast(device.type, computed if is_mixed else None, enabled=is_mixed):
        loss = model(ids[:, :-1], targets=ids[:, 1:]).loss
    (loss * LOSS_SCALE).backward()
    results = {"loss": loss, **{name: weight.grad for name, weight in model.named_parameters()}}
    return {name: value.detach().float().cpu() for name, value in results.items()}


def relative_error(found: Tensor, expected: Tensor) -> float:
    error = (found - expected).norm() / expected.norm()
    return float(error.nan_to_num(nan=1e9, posinf=1e9))


def shapes(options: Options) -> list[str]:
    """The three largest that fit on this card."""
    if options.small:
        return [SMALL_SHAPE]
    gibibytes = torch.cuda.get_device_properties(0).total_memory / 2**30 if has_card() else 0
    return [shape for shape, needed in SHAPES.items() if needed <= gibibytes][-3:]


def time_step(options: Options, shape: str, backend: str) -> Finding:
    flags = [f"--trainer.accelerator={options.device.type}", f"--model.backend={backend}"]
    repeats = 1 if options.small else 7
    report = printed_json("bench", *flags, "--parts", "step", "--shapes", shape, f"--repeats={repeats}")
    (result,) = report["results"]
    arms = result["arms"]
    transformers = [arm["speed_of_ours"] for name, arm in arms.items() if name.startswith("transformers")]
    return {
        "shape": shape,
        "precision": result["precision"],
        "backend": result["backend"],
        "speed_over_twin": arms["dense"]["speed_of_ours"],
        "speed_over_transformers": min(transformers, default=None),
        "utilization": {name: arm["share_of_matmul_rate"] for name, arm in arms.items()},
        "bench": report,
    }


def bench(options: Options) -> Iterator[Finding]:
    """A step of the MoE, of its dense twin and of transformers, at three sizes."""
    for shape in shapes(options):
        yield time_step(options, shape, "auto")


def compare(options: Options) -> Iterator[Finding]:
    flags = options.flags("--config=characters", "--trainer.max_steps=100")
    seeds = "[0]" if options.small else "[0,1]"
    yield printed_json("compare", *flags, f"--seeds={seeds}", f"--run_dir={options.scratch / 'study'}")


def recipe(options: Options) -> Iterator[Finding]:
    """stories_top1. Without TinyStories' archive it reads other text, and then has no loss to match."""
    is_stories = STORIES.exists() and not options.fit_flags and not options.small
    source = [] if STORIES.exists() else ["--data.source=python-stdlib"]
    minutes, seconds = divmod(int(0.7 * options.seconds), 60)  # so that a slow card still reports its loss
    flags = options.flags(
        "--config=stories_top1", f"--trainer.max_time=00:00:{minutes:02}:{seconds:02}", *source
    )
    summary = fit(options.scratch / "recipe", *flags)
    yield {
        "ok": not summary["stopped"],
        "reference_val_loss": REFERENCE_LOSS if is_stories else None,
        **summary,
    }


def triton(options: Options) -> Iterator[Finding]:
    """The two largest steps of `bench` again, on the Triton kernels."""
    for shape in shapes(options)[-2:]:
        finding = time_step(options, shape, "triton")
        yield {"ok": finding["backend"] == "triton" or not has_card(), **finding}


def tests(options: Options) -> Iterator[Finding]:
    import pytest

    files = [str(path) for path in sorted(ROOT.glob("tests/*/test_*.py")) if "mark.gpu" in path.read_text()]
    status = pytest.main(["-m", "gpu", "-q", "--tb=short", "--continue-on-collection-errors", *files])
    yield {"ok": status == 0}


PARTS: dict[str, Callable[[Options], Iterator[Finding]]] = {
    part.__name__: part for part in (machine, continued, reference, bench, compare, recipe, triton, tests)
}


def main(name: str, findings: str, seconds: str, size: str, *fit_flags: str) -> None:
    """Appends each finding to the file `findings`, as a line of JSON."""
    hush_libraries()
    options = Options(Path(findings).parent, float(seconds), size == "small", list(fit_flags))
    for finding in PARTS[name](options):
        with open(findings, "a") as file:
            print(json.dumps(finding), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
