"""A command with no config starts from the quickstart. A run that has begun keeps what it began from."""

from collections.abc import Callable
from dataclasses import replace

from moe_lightning.config.arguments import Arguments
from moe_lightning.config.differences import setting_differences
from moe_lightning.config.layers import BALANCERS, is_set, lookup, merged
from moe_lightning.config.model import DEFAULT_BALANCERS
from moe_lightning.config.run_config import RunConfig
from moe_lightning.errors import note, require, warn
from moe_lightning.runs.command_line import read_config
from moe_lightning.runs.record import RunRecord
from moe_lightning.shipped import QUICKSTART, SHIPPED_CONFIGS, is_quickstart

FindRecord = Callable[[Arguments], RunRecord | None]


def with_quickstart(arguments: Arguments, find_continued: FindRecord | None = None) -> Arguments:
    """The arguments that a verb goes by. `find_continued` gives the record of the run that they continue.

    `init_from` brings its own model, tokenizer and rates, which the quickstart's must not replace.
    """
    is_implied = not arguments.files and arguments.flagged("init_from") is None
    if not is_implied and not any(is_quickstart(path) for path, _ in arguments.files):
        return arguments
    continued = find_continued(arguments) if find_continued else None
    if continued is not None and began_before_subwords(continued, arguments):
        warn(
            f"this began from the config `{earlier_config(arguments)}`, which is what the command "
            "meant in release 0.2.0, and so it continues from that"
        )
        return _as_released(arguments)
    if not is_implied:
        return arguments
    arguments = _as_today(arguments)
    _check_removed_balancers(arguments)
    if not {"-h", "--help"} & set(arguments.rest):
        note("no --config, so starting from --config quickstart")
    return arguments


def earlier_config(arguments: Arguments) -> str:
    """The shipped config that holds what releases up to 0.2.0 took in place of today's quickstart."""
    return "characters" if arguments.files else "defaults"


def began_before_subwords(record: RunRecord, arguments: Arguments) -> bool:
    """Whether the run has more settings in common with what the command meant then than with what it means
    now. Its format cannot tell, since continuing rewrites that."""
    stored = record.config.to_dict()
    defaults = RunConfig().to_dict()
    then = merged([defaults, _as_released(arguments).combined()])
    now = merged([defaults, _as_today(arguments).combined()])
    differences = [each for each in setting_differences(then, now) if record.knows(each.key)]
    as_then = sum(lookup(stored, each.key) == each.old for each in differences)
    as_now = sum(lookup(stored, each.key) == each.new for each in differences)
    return as_then > as_now


def _as_today(arguments: Arguments) -> Arguments:
    return replace(arguments, files=arguments.files or [(QUICKSTART, read_config(QUICKSTART))])


def _as_released(arguments: Arguments) -> Arguments:
    earlier = SHIPPED_CONFIGS / f"{earlier_config(arguments)}.yaml"
    files = [
        (earlier, read_config(earlier)) if is_quickstart(path) else (path, layer)
        for path, layer in _as_today(arguments).files
    ]
    return replace(arguments, files=files)


def _check_removed_balancers(arguments: Arguments) -> None:
    """Who removes the default balancer means to train without one, and would still have the quickstart's."""
    ((_, quickstart),) = arguments.files
    own = lookup(quickstart, BALANCERS, {})
    left = [name for name in own if lookup(arguments.combined(), f"{BALANCERS}.{name}") is not None]
    for name in DEFAULT_BALANCERS.keys() - own.keys():
        key = f"{BALANCERS}.{name}"
        is_removed = is_set(merged(arguments.flags), key) and arguments.flagged(key) is None
        if is_removed:
            require(
                not left,
                f"--{key}=null would do nothing, since with no --config the run starts from the quickstart, "
                f"whose balancers are: {', '.join(left)}. Set those to null, or add --config defaults",
            )
