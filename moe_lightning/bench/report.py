"""The results of `bench` as plain tables."""

from moe_lightning.bench.results import ContestResult, Measurement, Setup

NAME_WIDTH = 33
COLUMNS = f"{'median ms':>10}{'quartiles':>18}{'tokens/s':>11}{'ours is':>9}{'of matmul':>11}{'peak MiB':>10}"


def format_setup(setup: Setup) -> str:
    if setup.compile:
        kernels = "torch.compile"
    elif setup.cpu_kernels is not None:
        kernels = setup.cpu_kernels
    else:
        kernels = "not compiled"
    rates = [f"{rate / 1e9:,.0f} GFLOP/s in {precision}" for precision, rate in setup.matmul_rates.items()]
    return (
        f"{setup.device}, {setup.threads} threads, torch {setup.torch}, "
        f"transformers {setup.transformers or 'not installed'}\n"
        f"{setup.optimizer}, {kernels}; a large matrix product runs at {', '.join(rates)}\n"
        "A shape is width,expert_hidden,experts,top_k. `ours is` gives our speed as a multiple of that row's."
    )


def format_contest(result: ContestResult) -> str:
    lines = [_format_heading(result)]
    for group in result.precisions:
        lines.append(f"{group.precision:{NAME_WIDTH + 2}}{COLUMNS}")
        for name, measurement in group.arms.items():
            lines.append(_format_row(name, measurement))
        for name, reason in group.left_out.items():
            lines.append(f"  {name:{NAME_WIDTH}}not timed: {reason}")
    if len(result.precisions) > 1:
        lines.append("best against best")
        for fastest in result.best.values():
            lines.append(f"{_format_row(fastest.arm, fastest.measurement)}  {fastest.precision}")
    return "\n".join(lines)


def _format_heading(result: ContestResult) -> str:
    first = result.precisions[0]
    facts = [f"{result.part} {result.shape}"]
    if result.part != "layer":
        facts.append(f"{result.layers} layers, vocabulary {result.vocab_size:,}")
    facts.append(f"{result.tokens:,} tokens")
    if first.backend is not None:
        facts.append(f"back end {first.backend}")
    if first.max_violation is not None:
        balance = f"max violation {first.max_violation:.1f}"
        facts.append(f"skewed, {balance}" if result.skewed else balance)
    return "; ".join(facts)


def _format_row(name: str, measured: Measurement) -> str:
    low, high = measured.quartiles
    quartiles = f"{1e3 * low:.1f} - {1e3 * high:.1f}"
    memory = ""
    if measured.peak_memory_bytes is not None:
        memory = f"{measured.peak_memory_bytes / 2**20:,.0f}"
    return (
        f"  {name:{NAME_WIDTH}}"
        f"{1e3 * measured.seconds:>10.1f}"
        f"{quartiles:>18}"
        f"{measured.tokens_per_second:>11,.0f}"
        f"{measured.speed_of_ours:>8.2f}x"
        f"{measured.share_of_matmul_rate:>11.0%}"
        f"{memory:>10}"
    )
