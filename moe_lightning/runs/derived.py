"""Runs that have taken no step: what `import`, `upcycle`, `prune` and `save` write.

Such a run keeps the record of its source, and its config.yaml starts a new run from its weights.
"""

from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from moe_lightning.balancers import BUILT_IN_BALANCERS
from moe_lightning.balancers.specs import build_balancers
from moe_lightning.config.callbacks import MonitorConfig
from moe_lightning.config.layers import CLASS_SETTINGS, lookup, merge, nest
from moe_lightning.config.model import ModelConfig
from moe_lightning.config.optim import OptimConfig
from moe_lightning.config.run_config import RunConfig, without_defaults
from moe_lightning.config.trainer import TrainerConfig
from moe_lightning.data.settings import DataSettings
from moe_lightning.data.tokenize.tokenizers import Tokenizer
from moe_lightning.errors import UserError, require, warn
from moe_lightning.model.accounting import skeleton
from moe_lightning.model.architecture import Architecture
from moe_lightning.model.transformer import CausalLM
from moe_lightning.runs.atomic import new_folder, require_free
from moe_lightning.runs.checkpoint import checkpoint_contents, write_file
from moe_lightning.runs.folder import RunFolder
from moe_lightning.runs.record import ModelIdentity, Origin, RunRecord

LAPTOP_CONTEXT = 256
LOAD_WEIGHT = 0.01
# These say where the source trained. The new run may be on another machine, or have fewer experts to share.
HARDWARE = ("accelerator", "strategy", "devices", "num_nodes")


def save(model: CausalLM, tokenizer: Tokenizer, run: str | Path) -> None:
    """Write a model as a new run folder like that of `import`, which `load` and every verb take."""
    require(
        isinstance(model, CausalLM),
        f"save takes a CausalLM, such as module.model, not {type(model).__name__}",
    )
    require(
        tokenizer.vocab_size <= (model.arch.vocab_size or 0),
        f"the tokenizer has {tokenizer.vocab_size} tokens, and the model only {model.arch.vocab_size}",
    )
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    expected = {name: tensor.shape for name, tensor in skeleton(model.arch).state_dict().items()}
    wrong = sorted(name for name in shapes | expected if shapes.get(name) != expected.get(name))
    if wrong:
        raise UserError(
            f"the weight {wrong[0]} is not as the model's arch describes it, so the run would not load"
        )
    write_run(run, model, tokenizer.to_dict(), Origin("save"))


def write_run(
    run: str | Path,
    model: CausalLM,
    tokenizer: dict[str, Any] | None,
    origin: Origin,
    load_weight: float | None = None,
) -> None:
    """`load_weight` is that of the Switch loss, for a source that has no balancers of its own here."""
    record = _derived_record(model, origin, load_weight)
    config = replace(record.config, init_from=str(require_free(run)))
    record = replace(record, config=config, model=ModelIdentity.of_tokenizer(tokenizer))
    values = config.to_dict()
    if not record.has_readable_data:
        # Without the defaults, the config does not name the default corpus as if it were this model's.
        whole = {"arch": values["model"]["arch"], "balancers": values["model"]["balancers"]}
        values = without_defaults(values, RunConfig().to_dict())
        values["model"] = values.get("model", {}) | whole
    with new_folder(run) as staging:
        folder = RunFolder(staging)
        folder.checkpoints.mkdir()
        write_file(folder.last, checkpoint_contents(model, tokenizer, record))
        folder.write_record(record)
        folder.write_config(values)


def _derived_record(model: CausalLM, origin: Origin, load_weight: float | None) -> RunRecord:
    gentle = _gentle_config(model.arch, load_weight)
    source = origin.record
    if source is None or source.known == ("model.arch",):  # it was never trained here
        if source is not None and source.config.arch.moe is not None and source.origin is not None:
            gentle = gentle.with_model(balancers=source.config.model.balancers)
        return RunRecord(_trainable(gentle, model), origin=origin, known=("model.arch",))

    values = _inherited_settings(source, gentle)
    config = RunConfig.from_dict(values).with_arch(model.arch)
    if source.config.arch.moe is None:
        config = config.with_model(balancers=gentle.model.balancers)
    windows = source.training.windows_per_step
    if source.has_readable_data and windows is not None:  # one device takes the steps that several took
        config = config.with_trainer(accumulate_grad_batches=max(1, windows // values["data"]["batch_size"]))
    if not source.has_readable_data:
        known = tuple(key for key in source.known or ("model",) if key != "data")
        return RunRecord(_trainable(config, model), origin=origin, known=known)
    training = replace(source.training, changes=())
    begun_anew = replace(source, command=None, origin=origin, budget_seconds=None)
    return replace(begun_anew, config=_trainable(config, model), training=training)


def _gentle_config(arch: Architecture, load_weight: float | None) -> RunConfig:
    """Settings that are gentle on a pretrained model, and on a laptop."""
    balancers: dict[str, Any] = {}
    if arch.moe is not None:
        is_softmax = arch.moe.router.score == "softmax"
        if load_weight is None:
            load_weight = LOAD_WEIGHT if is_softmax else 0.0
        if load_weight:
            balancers["load"] = {"class_path": "SwitchLoss", "init_args": {"weight": load_weight}}
        if not is_softmax:
            balancers["bias"] = {"class_path": "SignBias", "init_args": {}}
    if arch.positions != "learned":  # learned positions have a row of weights for each place
        arch = replace(arch, context_length=min(arch.context_length, LAPTOP_CONTEXT))
    return RunConfig(
        model=ModelConfig(
            arch, balancers, OptimConfig(name="adamw", lr=5e-5, muon_lr=5e-4, weight_decay=0.0)
        ),
        data=DataSettings(batch_size=2, val_tokens=4096),
        monitor=MonitorConfig(sample_tokens=32, probe_tokens=512),
        trainer=TrainerConfig(max_steps=200, gradient_clip_val=1.0),
    )


def _inherited_settings(source: RunRecord, gentle: RunConfig) -> dict[str, Any]:
    """The source's settings where it has them, else the gentle ones. Its folders and classes are left out."""
    stored = source.config.to_dict()
    values = gentle.to_dict()
    for key in source.known or list(stored):
        merge(values, nest(key, None))  # cleared first, so that the section is replaced and not merged
        merge(values, nest(key, lookup(stored, key)))
    values |= {"run_dir": None, "ckpt_path": None, "allow": [], "expert_parallel_size": None}
    trainer = values["trainer"]
    for name in HARDWARE:
        del trainer[name]
    if trainer["max_steps"] < 1:  # a user's Trainer that counted epochs
        trainer["max_steps"] = gentle.trainer.max_steps

    # A config imports the classes that it names, and a checkpoint must not make anything be imported.
    if source.config.module_class is not None:
        _warn_left_out(f"your module {source.config.module_class.class_path}")
        values["model"] = source.config.model.to_dict()
    if not source.has_readable_data:
        values["data"] = gentle.to_dict()["data"]
    for key in sorted(CLASS_SETTINGS):
        if not _is_harmless(lookup(values, key)):
            _warn_left_out(key)
            merge(values, nest(key, None))
    return values


def _is_harmless(spec: Any) -> bool:
    """Whether a setting names no class, or one of torch's optimisers or schedulers with plain arguments."""
    if not spec or spec is True:
        return True
    if not isinstance(spec, dict) or not str(spec.get("class_path")).startswith("torch.optim."):
        return False
    return "dict_kwargs" not in spec and _names_nothing(list(spec.get("init_args", {}).values()))


def _names_nothing(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_names_nothing, value))
    if isinstance(value, str):
        return value.isidentifier()
    return not isinstance(value, dict)


def _trainable(config: RunConfig, model: CausalLM) -> RunConfig:
    """`config` without the settings that the new model has no place for, so that it trains."""
    balancers = {}
    for name, spec in config.model.balancers.items():
        if spec is not None and spec["class_path"] not in BUILT_IN_BALANCERS:
            _warn_left_out(f"your balancer {name!r}")
            continue
        try:
            build_balancers({name: spec}, model.arch)
        except UserError as error:
            warn(f"the new run's config.yaml leaves out the balancer {name!r}: {error}")
        else:
            balancers[name] = spec  # None keeps off a balancer that the router would bring
    names = list(model.state_dict())
    patterns = config.model.train_only
    if patterns is not None:
        patterns = [each for each in patterns if any(fnmatchcase(name, each) for name in names)]
        if patterns != config.model.train_only:
            warn("the new run's config.yaml leaves out the patterns of model.train_only that match no weight")
    return config.with_model(balancers=balancers, train_only=patterns or None)


def _warn_left_out(what: str) -> None:
    warn(f"the new run's config.yaml leaves out {what}. Add it there to keep it")
