"""What `analyze` prints of one model."""

from pathlib import Path

from moe_lightning.analysis import page
from moe_lightning.analysis.hash_answer import hash_answer
from moe_lightning.analysis.results import Analysis, LayerAnalysis
from moe_lightning.commands.output import print_fields, printable

PRINTED_TOKENS = 6  # of those that take the most experts, and of those that take the fewest


def print_analysis(analysis: Analysis, output: Path) -> None:
    print_losses(analysis)
    print()
    if sentences := hash_answer(analysis):
        print("is the router just a hash?", *sentences, sep="\n  ", end="\n\n")
    print_findings(analysis)
    print()
    print_fields({"page": output.absolute(), "json": page.json_path(output.absolute())})


def print_losses(analysis: Analysis) -> None:
    tokens = "scored tokens" if analysis.val_tokens < analysis.routed_tokens else "tokens"
    if analysis.intervention_tokens < analysis.val_tokens and analysis.val_loss is not None:
        print(f"loss on all {analysis.val_tokens:,} {tokens}: {analysis.val_loss:.4f}")
    print(f"validation loss on {analysis.intervention_tokens:,} {tokens}")
    learned = analysis.interventions["learned"]
    for name, loss in analysis.interventions.items():
        if loss is None:
            print(f"  {name:<9} not finite")
        elif name == "learned" or learned is None:
            print(f"  {name:<9} {loss:.4f}")
        else:
            print(f"  {name:<9} {loss:.4f}  {loss - learned:+.4f}")


def describe_experts_per_token(layer: LayerAnalysis) -> str:
    line = f"layer {layer.layer}: {layer.experts_per_token:.2f} experts per token"
    if not layer.most_experts:
        return line
    most = " ".join(each.token for each in layer.most_experts[:PRINTED_TOKENS])
    fewest = " ".join(each.token for each in layer.fewest_experts[:PRINTED_TOKENS])
    return f"{line}; most for {most}; fewest for {fewest}"


def print_findings(analysis: Analysis) -> None:
    lines = []
    if analysis.varies:
        lines += [describe_experts_per_token(layer) for layer in analysis.layers]
    for message in analysis.findings.values():
        lines.append(f"on this data: {message}")
    if not analysis.findings:
        lines.append(f"on this data: {analysis.without_findings()}")
    for finding in analysis.training_findings.values():
        lines.append(f"in training, at step {finding['step']}: {finding['message']}")
    for reason in analysis.left_out.values():
        lines.append(f"left out: {reason}")
    for caveat in analysis.knockout_caveats():
        lines.append(f"knock-outs: {caveat}")
    print(printable("\n".join(lines)))
