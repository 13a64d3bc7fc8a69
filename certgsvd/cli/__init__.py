"""The command line: thin commands over the Python API, which each imports only when it runs."""

import typer

from certgsvd.cli import attack, bias, check, estimate, gsvd, lipschitz, pullback, radius, report, verify
from certgsvd.cli.running import command

app = typer.Typer(
    help="Prove things about trained neural networks. Exit status: 0 done, 1 a requirement is not proved, "
    "2 bad or unsupported input, 3 a fault in certgsvd.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

for run in (
    lipschitz.lipschitz,
    gsvd.gsvd,
    radius.radius,
    verify.verify,
    report.report,
    check.check,
    estimate.estimate,
    attack.attack,
    bias.bias,
    pullback.pullback,
):
    app.command()(command(run))


def main() -> None:
    app(prog_name="certgsvd")
