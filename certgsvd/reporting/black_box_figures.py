"""Picture files of estimated spectra and of the detector's ROC curve."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator, PercentFormatter

from certgsvd.analyses.gsvd.result import GSVD
from certgsvd.blackbox.detector import Detection
from certgsvd.blackbox.estimation import EstimatedGSVD
from certgsvd.calls import public
from certgsvd.reporting.pictures import MOST_MARKS, PALETTE, drawing


@public
def plot_spectra(svd: EstimatedGSVD, path: str | Path | None = None, certified: GSVD | None = None) -> Figure:
    """Draw the estimated σ and the gains behind it, beside a certified σ if one is given."""
    order = svd.U.argmax(0).cpu()
    series = [
        *([] if certified is None else [("certified σ", certified.sigma, PALETTE[0], "-")]),
        ("estimated σ (not certified)", svd.sigma, PALETTE[1], "-"),
        ("gain after the ascent", svd.seen.gains[order], PALETTE[1], "--"),
        ("gain in the data", svd.seen.data_gains[order], PALETTE[-1], ":"),
    ]
    with drawing(path, 5.8, 4.2) as figure:
        axes, marker = figure.subplots(), "o" if len(order) <= MOST_MARKS else ""
        for label, values, colour, dashes in series:
            ranks = range(1, len(values) + 1)
            axes.plot(ranks, values.tolist(), dashes, color=colour, marker=marker, markersize=4, label=label)
        axes.set_yscale("log", nonpositive="mask")
        axes.set(xlabel="i", ylabel="output distance ÷ input distance")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
        figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


@public
def plot_roc(detection: Detection, path: str | Path | None = None) -> Figure:
    """Draw the ROC curves of the lift's score and of its baseline."""
    series = [
        ("lift", detection.lift, PALETTE[0]),
        ("gap of the top two classes", detection.margin, PALETTE[1]),
    ]
    with drawing(path, 4.6, 4.9) as figure:
        axes = figure.subplots()
        for label, roc, colour in series:
            axes.plot(*roc.curve, color=colour, linewidth=1.9, label=f"{label}, AUC {roc.auc:.2f}")
        axes.plot((0, 1), (0, 1), ":", color=PALETTE[-1], label="chance")
        axes.set(xlabel="clean inputs flagged", ylabel="perturbed inputs flagged", aspect="equal")
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        figure.legend(loc="outside upper center", frameon=False)
    return figure
