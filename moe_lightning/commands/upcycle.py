"""Turn a dense run into a Mixture of Experts that starts out computing the same function."""

from moe_lightning.commands.import_ import print_new_run
from moe_lightning.commands.parsing import verb_parser
from moe_lightning.convert.upcycling import upcycle, upcycle_run


def main(argv: list[str]) -> None:
    parser = verb_parser("upcycle", __doc__, allow=True)
    parser.add_argument("run", metavar="RUN", help="A dense run, trained or imported, or its checkpoint.")
    parser.add_argument("new", metavar="NEW", help="The run folder to write: new, or empty.")
    option_names = parser.add_function_arguments(upcycle, skip={"dense"}, as_group=False)
    args = parser.parse_args(argv)
    options = {name: args[name] for name in option_names}
    print_new_run(args.new, upcycle_run(args.run, args.new, args.allow, **options))
