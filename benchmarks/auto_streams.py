"""`auto` against the unadapted model, on streams that are sorted, skewed, long or not shifted.

    python benchmarks/auto_streams.py DATA_ROOT MODELS [--only TASK]

DATA_ROOT holds the small suite. A source model that MODELS/TASK/model lacks is trained first, on
seven eighths of the source images; the rest are the stream without a shift.
"""

import argparse
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from sfda import Adapter, SourceModel
from sfda.cli.run import Run
from sfda.data import ClassSplit, ImageSet, find_images
from sfda.metrics import Scores, defined


class Task(NamedTuple):
    source: str
    target: str
    split: ClassSplit
    recipe: str


RESNET = (
    "--model.backbone=resnet18.tv_in1k --model.image_size=128 --data.batch_size=32 "
    "--trainer.max_steps=100"
)
SMALL_CNN = "--model.backbone=small_cnn --trainer.max_epochs=5"
TASKS = {
    "webcam-amazon_opda": Task(
        "office31/webcam/images", "office31/amazon/images", ClassSplit(10, 10, 11), RESNET
    ),
    "photo-cartoon_pda": Task("pacs/photo", "pacs/cartoon", ClassSplit(4, 3, 0), RESNET),
    "mnist-mnistm_oda": Task("digits/mnist", "digits/mnistm", ClassSplit(5, 0, 5), SMALL_CNN),
}


class Domain:
    """Decoded images in the order of their classes, with the source model's answers."""

    def __init__(self, images: ImageSet, model: SourceModel) -> None:
        resize, names = model.preprocessing.resize, images.class_names
        self.pixels = torch.cat([resize(images.read(i)[None]) for i in range(len(images))])
        self.classes = torch.tensor([names.index(str(name)) for name in images.classes])
        self.labels = torch.as_tensor(images.labels(model.class_names))
        self.shuffled = torch.randperm(len(images))
        self.model = model
        self.source_answers = self.answers("source_only", torch.arange(len(images)), 64)

    def answers(self, preset: str, order: Tensor, batch_size: int) -> Tensor:
        adapter = Adapter.from_preset(preset, deepcopy(self.model))
        batches = (self.pixels[ids] for ids in order.split(batch_size))
        return torch.cat([adapter.step(images).labels for images in batches]).cpu()

    def report(self, name: str, orders: list[Tensor], batch_size: int = 64) -> str:
        """A table row of the means over ``orders``, each of which starts from the source model."""
        rows = []
        for order in orders:
            answers = self.answers("auto", order, batch_size)
            both = self._score(self.source_answers[order], order), self._score(answers, order)
            rows.append([*both, (answers == self.model.num_classes).float().mean()])
        table = 100 * torch.tensor(rows)
        cells = [*table.mean(dim=0), (table[:, 1] - table[:, 0]).min()]
        return f"| {name} | {sum(map(len, orders))} | {' | '.join(f'{c:.1f}' for c in cells)} |"

    def _score(self, answers: Tensor, order: Tensor) -> float:
        scores = defined(Scores(self.model.num_classes)(answers, self.labels[order]))
        return scores.get("h_score", scores["accuracy"])


def source_model(images: ImageSet, recipe: str, folder: Path) -> SourceModel:
    if not (folder / "model").exists():
        listing = folder.with_suffix(".csv")
        rows = (
            f'"{path}",{name}\n' for path, name in zip(images.paths, images.classes, strict=True)
        )
        listing.parent.mkdir(parents=True, exist_ok=True)
        listing.write_text("path,label\n" + "".join(rows))
        options = [f"--data.path={listing}", f"--run_dir={folder}", *recipe.split()]
        Run("fit", ["--config=source", "--trainer.enable_progress_bar=false", *options]).execute()
    return SourceModel.load(folder / "model").to("cuda" if torch.cuda.is_available() else "cpu")


def stress(task: Task, root: Path, folder: Path) -> Iterator[str]:
    source, target = find_images(root / task.source), find_images(root / task.target)
    source = source.only(task.split.classes("source", source.class_names))
    target = target.only(task.split.classes("target", target.class_names))
    trained_on = source.subset(i for i in range(len(source)) if i % 8)
    model = source_model(trained_on, task.recipe, folder)

    torch.manual_seed(0)
    held_out = Domain(source.subset(range(0, len(source), 8)), model)
    yield held_out.report("Held-out source images", [held_out.shuffled])

    shifted = Domain(target, model)
    order, classes = shifted.shuffled, shifted.classes[shifted.shuffled]
    # The classes' shares fall geometrically, in a random order, to a twentieth of the largest.
    shares = 20 ** -torch.linspace(0, 1, len(target.class_names))
    kept = torch.rand(len(order)) < shares[torch.randperm(len(shares))][classes]
    yield shifted.report("Shuffled", [order])
    yield shifted.report("Sorted by class", [order[classes.argsort(stable=True)]])
    yield shifted.report("1:20 imbalance", [order[kept]])
    yield shifted.report("One class", [order[classes == c] for c in range(task.split.shared)])
    yield shifted.report("Batch size 1", [order], batch_size=1)
    passes = torch.cat([torch.randperm(len(order)) for _ in range(10)])
    yield shifted.report("Ten passes", [passes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--only", choices=TASKS, action="append")
    arguments = parser.parse_args()
    for name in arguments.only or TASKS:
        print(f"\n| {name} | Images | Source only | auto | Rejected | Least gain |")
        print("|---" * 6 + "|")
        for row in stress(TASKS[name], arguments.data_root.resolve(), arguments.models / name):
            print(row, flush=True)


if __name__ == "__main__":
    main()
