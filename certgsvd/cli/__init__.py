"""The command line: thin commands over the Python API, which each imports only when it runs."""

import gc
import sys

import typer

from certgsvd.cli import (
    attack,
    bias,
    check,
    estimate,
    gsvd,
    harden,
    jacobian,
    lipschitz,
    prove,
    pullback,
    radius,
    ranges,
    report,
    spectrum,
    verify,
)
from certgsvd.cli.running import BAD_INPUT, command
from certgsvd.cli.streams import abandon, complain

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
    spectrum.spectrum,
    radius.radius,
    prove.prove,
    ranges.output_range,
    jacobian.jacobian,
    verify.verify,
    report.report,
    check.check,
    harden.harden,
    estimate.estimate,
    attack.attack,
    bias.bias,
    pullback.pullback,
):
    app.command(run.__name__.removeprefix("output_"))(command(run))


def main() -> None:
    # Importing torch makes a million lasting objects, which the default threshold has scanned over and over.
    gc.set_threshold(100_000)
    try:
        app(prog_name="certgsvd")
    except OSError as error:
        # Commands handle their own failures, so this is typer printing the help or a usage error.
        abandon(sys.stdout)
        sys.exit(complain(f"cannot print the help: {error.strerror}", BAD_INPUT))
    finally:
        # Or Python would scan them once more as it exits.
        gc.freeze()
