"""Draws the pullbacks of the SVDNets that train_svdnet.py saved, and prints their output errors."""

import argparse
from pathlib import Path

import numpy as np

import certgsvd

# Fashion-MNIST's classes: trouser to dress, T-shirt to coat, sneaker to boot, sandal to bag, and so on.
CLASS_PAIRS = ((1, 3), (0, 4), (7, 9), (5, 8), (2, 1), (9, 0))
ROW_CLASSES = (0, 3, 4, 5, 8, 9)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build"), help="train_svdnet.py's folder")
    parser.add_argument("--form", choices=("learned", "exact"), default="learned")
    parser.add_argument("--refine", type=int, default=0, help="gradient steps that reduce each error")
    arguments = parser.parse_args(argv)
    try:
        svd = certgsvd.SVDNet.load(arguments.out / f"svdnet_{arguments.form}.safetensors").gsvd()
        data = dict(np.load(arguments.out / "test_samples.npz"))
    except (OSError, certgsvd.InputError) as error:
        parser.error(f"{error}. Run train_svdnet.py first, with the same --out")

    x, first = data["x"], np.unique(data["y"], return_index=True)[1]
    pairs, refine = first[np.array(CLASS_PAIRS)], arguments.refine
    grids = {
        "null_samples": certgsvd.null_samples(svd, x, first[list(ROW_CLASSES)], refine=refine),
        "interpolation": certgsvd.interpolate(svd, x, pairs, refine=refine),
        "interpolation_held": certgsvd.interpolate(svd, x, pairs, refine=refine, hold=True),
    }
    for name, grid in grids.items():
        certgsvd.plot_pullbacks(grid, arguments.out / f"{name}.png")
        errors, kept = grid.relative_error, grid.output.argmax(2) == grid.target.argmax(2)
        print(
            f"{name}.png: median error {errors.median():.1%}, largest {errors.max():.1%}, "
            f"{kept.sum()} of {kept.numel()} in the target's class"
        )


if __name__ == "__main__":
    main()
