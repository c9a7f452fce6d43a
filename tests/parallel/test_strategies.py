"""Each strategy, in real processes over gloo on loopback, against one process at the same global batch."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from moe_lightning import UserError, load
from moe_lightning.cli import run
from moe_lightning.runs.checkpoint import Checkpoint
from tests.callbacks import use
from tests.processes import PATIENCE, Job, free_port
from tests.readers import curve, summary, weights

STRATEGIES = ["ddp", "fsdp2", "expert_parallel"]
COMMON = [
    "--trainer.max_steps=10",
    "--trainer.accumulate_grad_batches=2",
    "--trainer.gradient_clip_val=0.3",
    "--trainer.log_every_n_steps=1",
    "--trainer.val_check_interval=5",
    "--checkpoint.every_n_train_steps=3",
    "--model.arch.init=torch",
]
RECIPES = {
    "global loss": [
        "--model.balancers.load.scope=global",
        "--model.balancers.load.weight=0.1",
        "--model.arch.tie_embeddings=true",
        "--model.arch.moe.shared_experts=1",
        "--model.arch.ffn_bias=true",
        "--data.document_mask=true",
        use("ScoreSome"),
    ],
    "sign bias": [
        "--model.balancers.load=null",
        "--model.balancers.bias=SignBias",
        "--model.arch.moe.router.score=sigmoid",
        "--model.optim.name=muon",
    ],
    # With experts 2 and 3 idle, expert parallelism sends rank 1 no token. Renormalising would leave their
    # router rows a gradient of rounding noise alone, which Adam blows up differently in every run.
    "idle experts": [
        "--model.balancers.load=null",
        "--model.arch.moe.router.renormalize=false",
        use("Shun", experts=2),
        "--model.activation_checkpointing=true",
    ],
}


@pytest.fixture(scope="module")
def train(small_flags, tmp_path_factory):
    """`train(recipe, strategy, processes)`: the finished run, at a global batch of 16. Each runs once."""
    root, done = tmp_path_factory.mktemp("runs"), {}

    def flags(recipe, strategy, processes):
        return [
            *small_flags,
            *COMMON,
            *RECIPES[recipe],
            f"--trainer.strategy={strategy}",
            f"--data.batch_size={16 // processes}",
        ]

    def train(recipe, strategy="auto", processes=1, *more):
        key = recipe, strategy, processes, *more
        if key not in done:
            folder = root / str(len(done))
            record = use("Record", path=f"{folder}.pt")
            done[key] = Job(folder, [*flags(recipe, strategy, processes), record, *more], processes).finish()
        return done[key]

    train.flags = flags
    return train


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def assert_follows(ours, alone):
    steps, expected = (torch.load(f"{folder}.pt") for folder in (ours, alone))
    assert len(steps) == 10
    assert any(step["scalars"]["optim/grad_norm"] > 0.3 for step in expected), "clipping never acted"
    assert_close(steps, expected)  # losses, the gradient and its norm, and usage over all processes
    assert_close(weights(ours), weights(alone))
    for name in ("val_loss", "val_tokens", "val_bits_per_byte", "max_violation", "tokens"):
        assert summary(ours)[name] == pytest.approx(summary(alone)[name], abs=1e-5)
    assert len(list(ours.glob("events.*"))) == 1


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_processes_follow_one(train, strategy, recipe):
    assert_follows(train(recipe, strategy, 2), train(recipe))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["global loss", "sign bias"])
def test_a_mesh_of_data_and_expert_parallelism_follows_one_process(train, recipe):
    assert_follows(train(recipe, "expert_parallel", 4, "--expert_parallel_size=2"), train(recipe))


# torchrun's own store would listen on every interface.
TORCHRUN_ON_LOOPBACK = """
import socket
from torch.distributed import TCPStore, run
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

def store(host, port, size, is_master, timeout, **options):
    listener = socket.create_server((host, port)).detach() if is_master else None
    return TCPStore(host, port, size, is_master, timeout, master_listen_fd=listener, **options)

static_tcp_rendezvous.TCPStore = store
run.main()
"""


@pytest.mark.slow
def test_torchrun_as_two_nodes_follows_one_process(train, tmp_path):
    launch = [
        sys.executable,
        "-c",
        TORCHRUN_ON_LOOPBACK,
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    folder = tmp_path / "runs" / "defaults-0"  # no run_dir is given: the nodes must agree on one
    fit = [
        "-m",
        "moe_lightning",
        "fit",
        *train.flags("sign bias", "expert_parallel", 2),
        "--trainer.num_nodes=2",
        "--trainer.devices=1",
        use("Record", path=f"{folder}.pt"),
    ]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    nodes = [
        subprocess.Popen([*launch, f"--node-rank={node}", *fit], cwd=tmp_path, env=environment)
        for node in (0, 1)
    ]
    try:
        assert [node.wait(PATIENCE) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_follows(folder, train("sign bias"))


@pytest.mark.parametrize(
    "own, first, interface, refused",
    [
        ("127.0.1.1", "192.0.2.1", "", True),
        (None, "192.0.2.1", "", True),
        ("127.0.1.1", "192.0.2.1", "eth0", False),
        ("192.0.2.2", "192.0.2.1", "", False),
        ("127.0.1.1", "127.0.0.1", "", False),
    ],
)
def test_a_machine_that_the_others_cannot_reach_is_told_the_cure(
    fit_small, monkeypatch, own, first, interface, refused
):
    def resolve(host, _):
        if (address := first if host == "first" else own) is None:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, 0))]

    def connect(*_, **__):
        raise RuntimeError("Gloo connectFullMesh failed with Connection refused")

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(torch.distributed, "init_process_group", connect)
    launched = {"LOCAL_RANK": "0", "MASTER_ADDR": "first", "MASTER_PORT": "1"}
    monkeypatch.setattr(os, "environ", {**os.environ, **launched, "GLOO_SOCKET_IFNAME": interface})
    cause = "resolves to loopback" if refused else "could not connect"
    with pytest.raises(UserError, match=f"{cause}.*GLOO_SOCKET_IFNAME"):
        fit_small("run", "--trainer.num_nodes=2", "--trainer.devices=1")


@pytest.mark.slow
def test_a_run_moves_between_strategies_and_survives_signals_on_the_way(train, tmp_path):
    legs = [
        ("ddp", 2, use("Signal", name="SIGTERM", step=2), 2),
        ("fsdp2", 2, use("Signal", name="SIGTERM", step=4, rank=1), 4),
        ("expert_parallel", 2, use("Signal", name="SIGTERM", step=5, rank=0), 5),
        ("auto", 1, use("Signal", name="SIGTERM", step=7), 7),
        ("expert_parallel", 2, use("Signal", name="SIGUSR1", step=8), 8),
        ("fsdp2", 4, use("Signal", name="SIGINT", step=9, rank=3), 9),
    ]
    for strategy, processes, signal, step in legs:
        job = Job(tmp_path / "run", [*train.flags("sign bias", strategy, processes), signal], processes)
        assert min(job.wait()) > 128, job.output
        assert Checkpoint(job.folder).step == step
    folder = Job(tmp_path / "run", train.flags("sign bias", "ddp", 2), 2).finish()
    assert_close(weights(folder), weights(train("sign bias")))
    assert [step for step, _ in curve(folder, "train/loss")] == list(range(1, 11))


@pytest.mark.slow
def test_a_sharded_checkpoint_survives_kill_9_in_mid_write(train, tmp_path):
    flags = [*train.flags("sign bias", "fsdp2", 2), "--model.arch.dropout=0.1"]
    job = Job(tmp_path / "run", [*flags, use("KillInWrite", step=6, rank=1)], 2)
    assert job.wait() == [1, -9]
    assert "has died" in job.output and "Traceback" not in job.output
    assert (job.folder / "checkpoints/last.ckpt").is_symlink()
    assert Checkpoint(job.folder).step == 3
    Job(job.folder, flags, 2).finish()
    whole = train("sign bias", "fsdp2", 2, "--model.arch.dropout=0.1")
    torch.testing.assert_close(weights(job.folder), weights(whole), rtol=0, atol=0)
    assert len(list(job.folder.glob("checkpoints/*.shards"))) == 2  # the last and the best


@pytest.mark.slow
def test_when_a_process_that_lightning_started_is_killed_the_same_command_resumes(train, tmp_path):
    command = [
        sys.executable,
        "-m",
        "moe_lightning",
        "fit",
        *train.flags("sign bias", "ddp", 2),
        "--trainer.devices=2",
        f"--run_dir={tmp_path / 'run'}",
    ]
    options = {"timeout": PATIENCE, "start_new_session": True, "capture_output": True, "text": True}
    killed = subprocess.run([*command, use("Signal", name="SIGKILL", step=5, rank=1, group=False)], **options)
    assert killed.returncode != 0
    resumed = subprocess.run(command, **options)
    assert resumed.returncode == 0, resumed.stderr
    assert resumed.stdout.count("from step 3") == 1
    torch.testing.assert_close(
        weights(tmp_path / "run"), weights(train("sign bias", "ddp", 2)), rtol=0, atol=0
    )


@pytest.mark.parametrize("strategy", ["fsdp2", "expert_parallel"])
def test_a_sharded_run_works_in_one_process(train, strategy, tmp_path, capsys):
    folder = train("global loss", strategy, 2)
    model, _ = load(folder)
    assert model.head_weight is model.token_embedding.weight
    run(["validate", str(folder), "--json"])
    assert json.loads(capsys.readouterr().out)["val_loss"] == pytest.approx(
        summary(folder)["val_loss"], abs=1e-5
    )
    run(["generate", str(folder), "--prompt=fox", "--max_new_tokens=3"])
    assert capsys.readouterr().out.startswith("fox")
    run(["export", str(train("sign bias", strategy, 2)), str(tmp_path / "exported")])
    assert list((tmp_path / "exported").glob("*.safetensors"))


@pytest.mark.parametrize("strategy, share", [("ddp", 1), ("fsdp2", 0.5), ("expert_parallel", 0.5)])
def test_memory_falls_with_sharding_as_describe_says(train, strategy, share, capsys):
    measured, alone = summary(train("sign bias", strategy, 2)), summary(train("sign bias"))
    run(["describe", *train.flags("sign bias", strategy, 2), "--trainer.devices=2", "--json"])
    estimated = json.loads(capsys.readouterr().out)
    for name in ("parameter_bytes", "optimizer_bytes"):
        assert measured[name] == pytest.approx(share * alone[name], rel=0.03)
        assert estimated[name] == pytest.approx(measured[name], rel=0.03)


def test_fsdp2_in_mixed_precision_has_the_gradients_of_one_process(train):
    """Idle experts, recomputed blocks, and both kinds of part that stay in float32."""
    more = ["--trainer.precision=bf16-mixed", "--model.arch.norm=layernorm", "--trainer.max_steps=2"]
    runs = [train("idle experts", "fsdp2", 2, *more), train("idle experts", "auto", 1, *more)]
    ours, alone = (torch.load(f"{folder}.pt")[0] for folder in runs)
    assert ours["scalars"] == pytest.approx(alone["scalars"], rel=0.01)
    for name, expected in alone["gradients"].items():
        assert (ours["gradients"][name] - expected).norm() <= 0.03 * expected.norm(), name


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("strategy", ["fsdp2", "expert_parallel"])
def test_sharded_runs_train_in_bfloat16(train, strategy, precision):
    folder = train("sign bias", strategy, 2, f"--trainer.precision={precision}")
    assert summary(folder)["val_loss"] == pytest.approx(summary(train("sign bias"))["val_loss"], rel=0.02)
    assert weights(folder)["blocks.0.ffn.router.selection_bias"].dtype == torch.float32


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--trainer.strategy=expert_parallel", "--trainer.devices=3"], "num_experts=4"),
        (
            ["--trainer.strategy=expert_parallel", "--trainer.devices=2", "--expert_parallel_size=4"],
            "must divide",
        ),
        (["--trainer.strategy=fsdp2", "--trainer.precision=16-mixed"], "Use bf16-mixed"),
        (["--trainer.precision=16-true"], "Use bf16-mixed"),
        (["--trainer.strategy=deepspeed"], "fsdp2"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_at_the_start(fit_small, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        fit_small("run", *flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_gpus_on_nccl_follow_one(train, strategy):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    on_gpu = "--trainer.accelerator=cuda"
    assert_follows(train("global loss", strategy, 2, on_gpu), train("global loss", "auto", 1, on_gpu))
