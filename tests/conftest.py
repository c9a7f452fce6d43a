import functools
import os

import pytest

# Tests run side by side, and start processes of their own: one thread each is the quickest.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MOE_LIGHTNING_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def event_files_in_order():
    """TensorBoard reads them by name. Within one second of one process, number 100 would come before 99."""
    from tensorboard.summary.writer import event_file_writer

    event_file_writer._global_uid = event_file_writer.AtomicCounter(10**6)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


TEXT = "".join(f"{n} times {n % 7} is {n * (n % 7)}, and the quick brown fox knows it.\n" for n in range(300))
SMALL = [
    "--model.arch.d_model=16",
    "--model.arch.n_layers=2",
    "--model.arch.n_heads=2",
    "--model.arch.context_length=16",
    "--model.arch.d_ff=32",
    "--model.arch.moe.num_experts=4",
    "--data.batch_size=4",
    "--data.val_tokens=300",
    "--trainer.max_steps=4",
    "--trainer.val_check_interval=1.0",
    "--trainer.accelerator=cpu",
    "--monitor.pictures=false",
    "--monitor.sample_tokens=2",
]


@pytest.fixture(scope="session")
def small_corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "text.txt"
    path.write_text(TEXT)
    return path


@pytest.fixture(scope="session")
def small_flags(small_corpus):
    """Flags of a `fit` that takes a fraction of a second. They do not depend on the quickstart."""
    return ["--config=defaults", *SMALL, f"--data.source={small_corpus}"]


@pytest.fixture
def fit_small(small_flags, tmp_path):
    """`fit_small(name, *flags)` trains in this process, and returns the run folder."""
    from moe_lightning.cli import run

    def fit(name, *flags):
        run(["fit", *small_flags, f"--run_dir={tmp_path / name}", *flags])
        return tmp_path / name

    return fit


@pytest.fixture
def on_device(tmp_path):
    """Runs a verb, or a function of the test's module, where the device `pretend` exists. Gives an Outcome.

    on_device("fit", *small_flags, "--trainer.accelerator=pretend", f"--run_dir={tmp_path / 'run'}")
    on_device("validate", run, "--device=pretend", "--json").out
    on_device(function, *arguments).value  # it may use .to("pretend") and Trainer(accelerator="pretend")
    """
    from tests.on_device import run_on_device

    return functools.partial(run_on_device, tmp_path / "outcome.pickle")
