"""A job that cannot fit is refused, one that might is not, and running out is one line."""

import resource
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from moe_lightning import cli
from moe_lightning.bench.timing import peak_bytes
from moe_lightning.devices import memory
from moe_lightning.devices.out_of_memory import explained_out_of_memory
from moe_lightning.errors import UserError
from moe_lightning.model.transformer import CausalLM
from moe_lightning.training.fitting.memory import least_bytes
from moe_lightning.training.fitting.setup import RunSetup
from moe_lightning.training.optim.building import build_optimizer
from tests import processes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere no limit is read")
CPU, GIB = torch.device("cpu"), 2**30


def fit_under_ulimit(flags, folder):
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    size = (in_use // GIB + 2) * GIB
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
    fit, allowed = ["fit", *flags, f"--run_dir={folder}"], rf"GiB, and ulimit -v allows {size // GIB}\.0 GiB"
    with pytest.raises(UserError, match=rf"^a step needs at least .* {allowed}\. Lower --data.batch_size"):
        cli.run([*fit, "--data.batch_size=2000000"])
    with pytest.raises(UserError, match=rf"^this model needs at least .* {allowed}.*--check_memory=false"):
        cli.run([*fit, "--model.arch.d_model=65536"])
    assert not folder.exists()
    with pytest.raises(UserError, match=r"^out of memory when asking for [\d,]+ MiB more\. Lower --data"):
        cli.run([*fit, "--model.arch.d_model=65536", "--check_memory=false"])
    cli.run(fit)


def test_under_ulimit(small_flags, tmp_path):
    processes.call(fit_under_ulimit, small_flags, tmp_path / "run")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """`machine(groups, files)`: 16 GiB and 2 of swap, with these files of control groups, in GiB."""

    def make(groups, files):
        files = {name: size if size == "max" else int(size * GIB) for name, size in files.items()}
        meminfo = f"MemTotal: {16 * 2**20} kB\nMemFree: 1 kB\nSwapTotal: {2 * 2**20} kB"
        for name, text in {**files, "meminfo": meminfo, "self/cgroup": groups}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(memory, "PROC", tmp_path)
        monkeypatch.setattr(memory, "CGROUPS", tmp_path)

    return make


@pytest.mark.parametrize(
    "groups, files, expected",
    [
        ("0::/job", {"job/memory.max": "max", "other/memory.max": 1}, 18),
        ("0::/", {"memory.max": 4}, 6),
        ("0::/job/task", {"job/memory.max": 4, "job/task/memory.max": 8, "job/task/memory.swap.max": 0}, 4),
        ("4:memory:/docker/a\n1:cpu:/", {"memory/memory.limit_in_bytes": 4}, 6),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": 4, "memory/a/memory.memsw.limit_in_bytes": 5}, 5),
    ],
)
def test_the_limit_counts_control_groups_and_their_swap(machine, groups, files, expected):
    machine(groups, files)
    limit = memory.memory_limit(CPU)
    assert limit.size == expected * GIB and ("container" in limit.source) == (expected < 18)
    assert memory.memory_limit(CPU, processes=2).size == expected * GIB // 2


def test_a_container_too_small_refuses_to_train_or_load_but_reports_a_finished_run(fit_small, machine):
    run = fit_small("run")
    machine("0::/", {"memory.max": 1e-5, "memory.swap.max": 0})
    fit_small("run")
    with pytest.raises(UserError, match="the container or job is limited to"):
        fit_small("run", "--trainer.max_steps=5")
    with pytest.raises(UserError, match=r"this model needs at least .* the container"):
        cli.run(["validate", str(run), "--device=cpu"])
    fit_small("run", "--trainer.max_steps=5", "--check_memory=false")


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--model.optim.name=muon", "--data.batch_size=1"],
        ["--model.arch.moe=null", "--model.arch.activation=relu", "--model.arch.d_ff=1024"],
        ["--model.arch.moe.top_k=4", "--model.arch.d_ff=1024", "--model.arch.n_kv_heads=1"],
        ["--model.arch.moe.shared_experts=1", "--model.arch.moe.capacity_factor=0.1"],
        ["--model.activation_checkpointing=true"],
        ["--trainer.precision=bf16-mixed"],
    ],
)
def test_the_bound_is_below_what_tensors_really_take_but_not_far(small_flags, flags):
    settings = RunSetup.from_argv([*small_flags, "--model.arch.n_layers=4", "--data.batch_size=16", *flags])
    module, is_mixed = settings.build_module(settings.arch_for(32)), "bf16" in "".join(flags)
    ids = torch.randint(32, (settings.config.data.batch_size, 16), generator=torch.manual_seed(0))

    def train():
        optimizer = build_optimizer(module.model, settings.config.model.optim)
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=is_mixed):
                loss = module.model(ids, targets=ids).loss
            loss.backward()
            optimizer.step()

    least = max(least_bytes(settings.config.with_arch(module.arch), module, settings.build_trainer()))
    assert least <= peak_bytes(train, CPU) <= 6 * least


def test_with_a_callback_that_might_freeze_weights_only_the_weights_count(small_flags):
    settings = RunSetup.from_argv(small_flags)
    module, trainer = settings.build_module(settings.arch_for(32)), settings.build_trainer()
    trainer.callbacks.append(type("Own", (Callback,), {"__module__": "mine"})())
    weights = sum(weight.nbytes for weight in module.parameters())
    assert least_bytes(settings.config.with_arch(module.arch), module, trainer) == (weights, weights)


def test_running_out_is_one_line_that_names_only_the_verbs_flags(fit_small, small_flags, monkeypatch, capsys):
    run = str(fit_small("run"))
    monkeypatch.setattr(CausalLM, "forward", lambda *_, **__: torch.empty(2**58))
    bench = ["bench", *small_flags, "--default_allocator"]
    for argv in (["validate", run], ["generate", run], ["analyze", run], bench):
        with pytest.raises(UserError, match=r"^out of memory[^\n]*$") as caught:
            cli.run(argv)
        with pytest.raises(SystemExit):
            cli.run([argv[0], "--help"])
        usage = capsys.readouterr().out
        flags = [word.strip(",").partition("=")[0] for word in str(caught.value).split() if "--" in word]
        assert flags and all(flag in usage for flag in flags)


@pytest.mark.parametrize(
    "error, said",
    [
        (
            torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0"),
            "for 2.00 GiB more",
        ),
        (RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"), r"out of memory\. Less"),
        (MemoryError(), r"out of memory\. Less"),
    ],
)
def test_each_allocators_error_is_known(error, said):
    with pytest.raises(UserError, match=said), explained_out_of_memory("Less"):
        raise error


def test_other_errors_pass():
    with pytest.raises(RuntimeError, match="shape"), explained_out_of_memory("Less"):
        torch.ones(2).view(3)
