"""What the module adds to a Trainer's checkpoint, and how training goes on from one."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils._pytree import tree_map_only

from moe_lightning.balancers.state import as_text
from moe_lightning.data.datamodule import CorpusDataModule
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.vocabulary import tokenizer_to_keep
from moe_lightning.errors import UserError, warn
from moe_lightning.parallel.collectives import gather_from_processes
from moe_lightning.runs.checkpoint import Checkpoint
from moe_lightning.runs.checkpoint.files import find_checkpoint
from moe_lightning.runs.checkpoint.format import MODEL_PREFIX, header
from moe_lightning.runs.checkpoint.outputs import Weights, record_outputs
from moe_lightning.runs.checkpoint.read import OTHER_OUTPUTS
from moe_lightning.runs.record import Identity, ModelIdentity, RunRecord, describe, differences
from moe_lightning.training.lightning import compat
from moe_lightning.training.lightning.stopping import stop_reason
from moe_lightning.training.lightning.strategies import Sharded, between_steps
from moe_lightning.training.optim.state import ANEW, restore_optimizer
from moe_lightning.training.parts import ModuleParts


def hook_is_skipped(module: object, hook: str) -> UserError:
    return UserError(f"{type(module).__name__}.{hook} must call super().{hook}(checkpoint)")


def add_to_checkpoint(checkpoint: dict[str, Any], module: ModuleParts) -> None:
    """Add plain data alone, so that the file loads without running anything."""
    trainer = module.trainer
    run = module.run_state
    run.clock.pause()
    data_cursor = checkpoint.get(type(trainer.datamodule).__qualname__, {})  # type: ignore[attr-defined]
    progress = run.progress(data_cursor, stop_reason(trainer))
    record = run.record or run.describe(trainer)
    tokenizer = run.tokenizer.to_dict() if run.tokenizer else None
    with between_steps(module.trainer, module.model, module.run_state.config.compile):
        outputs = record_outputs(module.model, _averaged_weights(checkpoint), _gathers_16_bits(trainer))
    training_step = module.model.training_step
    checkpoint.update(header(record, run.config.arch, tokenizer, training_step, progress, outputs))
    cls = type(module)
    if not cls.__module__.startswith("moe_lightning."):
        checkpoint["module_class"] = f"{cls.__module__}.{cls.__qualname__}"
    checkpoint["optimizer"] = run.optimizer_description
    checkpoint.update(_balancer_states(module))
    # A LightningCLI lets these override its flags in silence, so only a subclass's own stay here.
    ours = {"seed", *run.config.arguments()}
    checkpoint["hyper_parameters"] = {
        name: value
        for name, value in checkpoint.get("hyper_parameters", {}).items()
        if name not in ours and not name.startswith("_") and _is_plain(value)
    }
    checkpoint.pop("hparams_name", None)


def _balancer_states(module: ModuleParts) -> dict[str, Any]:
    """The balancers' state, and each process's if they differ."""
    states = gather_from_processes(tree_map_only(Tensor, Tensor.cpu, module.balancing.state_dict()))
    if len(set(map(as_text, states))) == 1:
        return {"balancers": states[0]}
    return {"balancers": states[0], "balancers_by_process": states}


def _own_balancer_state(saved: Checkpoint, trainer: Trainer) -> dict[str, Any]:
    states = saved.contents.get("balancers_by_process")
    if states is None:
        return saved.contents.get("balancers", {})
    if len(states) != trainer.world_size:
        raise UserError(
            f"a balancer's state differed between the {len(states)} processes of this run, so it cannot "
            f"continue with {trainer.world_size}. Use {len(states)}, or {ANEW}"
        )
    return states[trainer.global_rank]


def _averaged_weights(checkpoint: dict[str, Any]) -> Weights:
    """Under Lightning's WeightAveraging the checkpoint holds the average, and the model other weights."""
    if "current_model_state" not in checkpoint:
        return None
    return {name.removeprefix(MODEL_PREFIX): each for name, each in checkpoint["state_dict"].items()}


def _gathers_16_bits(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, Sharded) and "16" in trainer.precision


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def restore_from_checkpoint(checkpoint: dict[str, Any], module: ModuleParts) -> None:
    """Check the checkpoint against the module, and lay it out as the Trainer is about to read it."""
    trainer = module.trainer
    run = module.run_state
    path = Path(str(trainer.ckpt_path))
    if path.is_dir():
        path = find_checkpoint(path)
    saved = Checkpoint(path, dict(checkpoint), arch=run.config.arch)
    if saved.tokenizer is not None and run.tokenizer is None:
        run.tokenizer = saved.open_tokenizer()
    elif saved.tokenizer is not None and run.planned is None:
        _keep_tokenizer(saved, module)
    if trainer.state.fn == "fit":
        _continue_run(checkpoint, saved, module)
    else:
        _check_same_model(saved, module)
    if isinstance(trainer.strategy, Sharded):
        saved.load_into(module.model)
    else:
        if module.strict_loading:
            saved.check_fits(module.model)
        checkpoint["state_dict"] = saved.module_state_dict()
    module.model.set_training_step(saved.training_step)
    allow = run.planned.config.allow if run.planned else []
    if module.strict_loading and OTHER_OUTPUTS not in allow:
        run.unchecked_source = saved


def _keep_tokenizer(saved: Checkpoint, module: ModuleParts) -> None:
    """A user's own Trainer opens the data before the checkpoint, so it may have to be opened again."""
    run = module.run_state
    data = module.trainer.datamodule  # type: ignore[attr-defined]
    if run.tokenizer is None or not isinstance(data, CorpusDataModule):
        return
    if data.tokenizer in ("char", "byte", "bpe") or run.tokenizer.to_dict() == saved.tokenizer:
        return
    run.tokenizer = tokenizer_to_keep(saved.open_tokenizer(), run.tokenizer)
    data.prepare_data()
    run.tokenizer = data.text_tokenizer  # one that was bound by hand stays, and is then compared


def check_outputs(module: ModuleParts) -> None:
    """Refuse a model that computes something else than the checkpoint that the Trainer has loaded.

    This waits for the first batch, since by then every hook of the user's is in place.
    """
    run = module.run_state
    saved = run.unchecked_source
    if saved is None:
        return
    run.unchecked_source = None
    trainer = module.trainer
    override = f"--allow {OTHER_OUTPUTS}" if run.planned else "module.strict_loading = False"
    cure = f"Use the code that it trained with, or go on as it is now with {override}"
    averaged = _averaged_weights(saved.contents)
    with between_steps(module.trainer, module.model, module.run_state.config.compile):
        saved.check_outputs(module.model, cure, averaged, _gathers_16_bits(trainer))


def _check_same_model(saved: Checkpoint, module: ModuleParts) -> None:
    run = module.run_state
    before = replace(saved.record, config=saved.record.config.with_arch(saved.arch))
    tokenizer = ModelIdentity.of_tokenizer(run.tokenizer.to_dict() if run.tokenizer else None)
    now = replace(before, config=before.config.with_arch(run.config.arch), model=tokenizer)
    found = differences(before, now, Identity.MODEL)
    if found:
        raise UserError(f"{saved.path} holds another model: {describe(found[0])}. Restore it, or {ANEW}")


def _continue_run(checkpoint: dict[str, Any], saved: Checkpoint, module: ModuleParts) -> None:
    run = module.run_state
    has_optimizer = saved.shapes("optimizer_state") or "lr_schedulers" in checkpoint
    if saved.training is None or not has_optimizer:
        raise UserError(f"{saved.path} holds weights alone, so training cannot continue. Instead, {ANEW}")
    if not run.seed_is_given and saved.record.knows("seed_everything"):
        run.seed = saved.record.config.seed_everything
    record = run.planned  # `fit` has asked the same of the record, before it wrote anything
    if record is None:
        _keep_data_settings(saved.record, module.trainer)
        now = run.describe(module.trainer)
        record = saved.record.continued_as(now, saved.step, f"Restore it, or {ANEW}")
    run.restore(record, saved.training)
    run.optimizer_source = saved
    for key, value in saved.contents.items():  # such as the state of callbacks, wherever it was stored
        checkpoint.setdefault(key, value)
    _place_in_data(checkpoint, module, saved.training.data_cursor)
    checkpoint.setdefault("callbacks", {})
    checkpoint.setdefault("lr_schedulers", [])
    # Lightning restores only what the checkpoint does not hold by name, such as several optimisers.
    checkpoint["optimizer_states"] = saved.contents.get("optimizer_states", [])


def _keep_data_settings(record: RunRecord, trainer: Trainer) -> None:
    """A DataModule that was left at a default takes the value that the run keeps, and is opened again."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    if not isinstance(data, CorpusDataModule):
        return
    for key, value in record.kept_settings().items():
        section, _, name = key.partition(".")
        if section == "data" and getattr(data, name) == getattr(DataSettings, name):
            setattr(data, name, value)
    data.setup("fit")


def restore_optimizer_and_balancers(module: ModuleParts) -> None:
    """The part of continuing that waits for the start of training, since only then is there an optimiser."""
    trainer = module.trainer
    run = module.run_state
    saved = run.optimizer_source
    if saved is not None:
        module.balancing.load_state_dict(_own_balancer_state(saved, trainer))
        if run.optimizer_description is not None and not saved.contents.get("optimizer_states"):
            is_scheduled = bool(trainer.lr_scheduler_configs)
            restore_optimizer(trainer.optimizers[0], run.optimizer_description, saved, is_scheduled)
    # The file is mapped into memory and is about to be replaced, so wait until every process has let it go.
    del saved
    run.optimizer_source = None
    gather_from_processes(None)


def _place_in_data(checkpoint: dict[str, Any], module: ModuleParts, cursor: dict[str, Any]) -> None:
    """Set the Trainer's counters and the DataModule's state to the start of the step that comes next."""
    trainer = module.trainer
    step = checkpoint["global_step"]
    data = trainer.datamodule  # type: ignore[attr-defined]
    name = type(data).__qualname__
    cursor = cursor or checkpoint.get(name, {})
    if isinstance(data, CorpusDataModule) and module.automatic_optimization:
        checkpoint[name] = cursor or {"start_window": step * data.windows_per_step(trainer)}
    else:
        if cursor:
            checkpoint[name] = cursor
        elif not compat.has_loader_state(checkpoint):
            warn("the training data keeps no state, so it starts its epoch again. Give it a state_dict")
        if "loops" in checkpoint:  # Lightning's own counters are right for such data
            return

    accumulation = trainer.accumulate_grad_batches
    batches = step * accumulation
    epoch = 0
    batch_in_epoch = batches
    epoch_length = trainer.limit_train_batches
    if isinstance(epoch_length, int) and epoch_length:
        if "loops" in checkpoint:
            batches = compat.batches_done(checkpoint)
        epoch, batch_in_epoch = divmod(batches, epoch_length)
        batch_in_epoch -= batch_in_epoch % accumulation  # an unfinished step's micro-batches are taken again
        batches = epoch * epoch_length + batch_in_epoch
    checkpoint.pop("loops", None)
    compat.start_at(trainer, step, batches, epoch, batch_in_epoch)
