"""``sfda demo``: train on printed digits, and adapt to handwritten ones with new classes."""

from argparse import ArgumentParser
from pathlib import Path

KNOWN = "0123456"


def main(command: str, args: list[str]) -> None:
    parser = ArgumentParser(prog="sfda demo", description=__doc__)
    parser.add_argument("--run_dir", type=Path, default=Path("runs/demo"), help="Where to write.")
    parser.add_argument("--config", action="append", default=[], help="Another method to show.")
    options = parser.parse_args(args)
    run_demo(options.run_dir, options.config)


def run_demo(folder: Path, configs: list[str]) -> None:
    from sfda.cli.run import Run
    from sfda.cli.summary import print_summary
    from sfda.experiments.demo_data import write_handwritten_digits, write_printed_digits

    def run(command: str, run_dir: Path, images: Path, *args: str) -> dict:
        places = ["--run_dir", str(run_dir), "--data.path", str(images), "--overwrite"]
        return Run(command, [*args, *places]).execute() or {}

    printed, handwritten = folder / "images" / "printed", folder / "images" / "handwritten"
    write_printed_digits(printed, KNOWN)
    write_handwritten_digits(handwritten)
    print(f"Training a source model on printed digits {KNOWN[0]} to {KNOWN[-1]}.")
    recipe = ["--model.backbone=small_cnn", "--trainer.max_epochs=5"]
    run("fit", folder / "source", printed, *recipe)
    print("Adapting it, without labels, to handwritten digits 0 to 9.")
    model = f"--model.source={folder / 'source' / 'model'}"
    run("test", folder / "before", handwritten, model, "--trainer.enable_progress_bar=false")
    results = run("fit", folder, handwritten, model, *(f"--config={name}" for name in configs))
    picture = folder / "demo.png"
    draw(folder / "before" / "predictions.csv", folder / "predictions.csv", picture)
    print_summary(results, folder)
    print(f"See {picture}")


def draw(
    before_file: Path, after_file: Path, picture: Path, rows: int = 3, columns: int = 12
) -> None:
    """Show the last images of the stream, each with its answers before and after adapting."""
    import pandas as pd
    from matplotlib.figure import Figure
    from PIL import Image

    from sfda.types import UNKNOWN

    before, after = (
        pd.read_csv(file, dtype=str, index_col="path").prediction
        for file in (before_file, after_file)
    )
    figure = Figure(figsize=(0.85 * columns, 1.25 * rows + 0.6), layout="constrained")
    figure.suptitle(
        f"Trained on printed {KNOWN[0]}–{KNOWN[-1]}. Under each handwritten digit: "
        "source model → adapted (? is unknown; green is right)."
    )
    axes = figure.subplots(rows, columns).flatten()
    for axis, path in zip(axes, after.index[-len(axes) :], strict=True):
        truth = digit if (digit := Path(path).parent.name) in KNOWN else UNKNOWN
        with Image.open(path) as image:
            axis.imshow(image, cmap="gray_r")
        axis.axis("off")
        style = {"transform": axis.transAxes, "ha": "center", "va": "top", "size": 13}
        axis.text(0.5, -0.08, "→", color="grey", **style)
        for x, answer in [(0.2, before[path]), (0.8, after[path])]:
            colour = "#1a7f37" if answer == truth else "#cf222e"
            axis.text(x, -0.08, answer.replace(UNKNOWN, "?"), color=colour, weight="bold", **style)
    figure.savefig(picture, dpi=100)
