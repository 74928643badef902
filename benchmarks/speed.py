"""`make bench`: images per second and peak memory of each preset, through each interface.

Beside them stand a plain PyTorch loop of the method, and the floor: the bare network passes that
the method needs. Batches hold 64 images. A dash marks what cannot run; the reasons follow.
"""

import argparse
import contextlib
import io
import logging
import multiprocessing
import resource
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import lightning
import torch
from plain import METHODS, run_plain
from workload import BATCH, Stopwatch, Workload

from sfda import AdaptationModule, Adapter, InputError, SourceModel, presets
from sfda._utils.process import set_up_process
from sfda._utils.ranks import Ranks
from sfda.cli.run import Run
from sfda.data import ImageLoader, find_images
from sfda.modules import SourceTrainingModule
from sfda.pseudo_labelers import MeanTeacherLabeler, SimulatedLabeler

# How many batches pass the network per step (without gradient, with it), if not (0, 1).
PASSES = {
    "source_only": (1, 0),
    "bn": (1, 0),
    "auto": (2, 0),  # Without its guide.
    "distil": (3, 1),
    "comet": (1.5, 1),
    "simulated_ce@0.5": (0.5, 0.5),
    "simulated_contrastive": (0, 2),
    "gmm_contrastive": (0, 2),
    "gmm_comet": (2, 1),
    "consistency": (1, 1),
    "roid": (0, 1.5),
    "lame": (1, 0),
    "deyo": (1, 1),
    "rotta": (3, 1),
    "adacontrast": (3, 1),
}
RATE = 1e-6  # So low that the share of selected samples stays as it was set.
watch = Stopwatch()
refusals: set[str] = set()


class Laps(lightning.Callback):
    def on_train_batch_end(self, *_: Any) -> None:
        watch.lap()

    on_predict_batch_end = on_train_batch_end


def labeler_settings(name: str, work: Workload) -> dict[str, float]:
    if name == "comet":
        return dict(zip(("known_below", "unknown_above"), thresholds(work), strict=True))
    return {"quantity": float(name.partition("@")[2])} if "@" in name else {}


def options(name: str, work: Workload) -> dict[str, Any]:
    kind = MeanTeacherLabeler if name == "comet" else SimulatedLabeler
    labeler = {"pseudo_labeler": kind(**s)} if (s := labeler_settings(name, work)) else {}
    return {"lr": RATE, "compile": work.compile, "guide": work.guide, **labeler}


def through_cli(name: str, work: Workload) -> None:
    flags: dict[str, Any] = {
        "config": name.partition("@")[0],
        "run_dir": tempfile.mkdtemp(dir=work.folder),
        "data.path": work.images,
        "data.batch_size": BATCH,
        "data.shuffle": "false",
        "data.num_workers": work.workers,
        "trainer.max_epochs": 1,
        "trainer.accelerator": work.device,
        "trainer.precision": work.precision,
        "trainer.callbacks": "__main__.Laps",
        "model.lr": RATE,
    }
    if name == "source":
        flags |= {"model.backbone": work.network, "model.pretrained": "false"}
    else:
        flags |= {"model.source": work.model, "model.score_source": "false"}
        flags |= {"model.compile": str(work.compile).lower(), "model.guide": work.guide}
        flags |= {f"model.pseudo_labeler.{k}": v for k, v in labeler_settings(name, work).items()}
    set_up_process()
    with contextlib.redirect_stdout(io.StringIO()):
        command = "predict" if name == "source_only" else "fit"
        Run(command, [f"--{flag}={value}" for flag, value in flags.items()]).execute()


def through_trainer(name: str, work: Workload) -> None:
    module: lightning.LightningModule
    if name == "source":
        module = SourceTrainingModule(work.network, pretrained=False, lr=RATE)
    else:
        settings = options(name, work) | {"score_source": False}
        module = AdaptationModule.from_preset(name.partition("@")[0], str(work.model), **settings)
    quiet: dict[str, Any] = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(
        max_epochs=1,
        accelerator=work.device,
        devices=1,
        precision=work.precision,
        callbacks=Laps(),
        **quiet,
    )
    trainer.fit(module, ImageLoader(find_images(work.images), BATCH, False, 0, work.workers))


def through_step(name: str, work: Workload) -> None:
    model, images = SourceModel.load(work.model).to(work.device), work.batch().to(work.device)
    adapter = Adapter.from_preset(name.partition("@")[0], model, **options(name, work))
    for _ in range(work.steps):
        with work.autocast():
            adapter.step(images)
        watch.lap()


def through_plain_loop(name: str, work: Workload) -> None:
    if name not in METHODS:
        raise InputError("No plain loop was written.")
    run_plain(name, work, watch)


def bare_passes(setting: tuple[str, str | None], work: Workload) -> None:
    """One pass per step over ready pixels, in a norm mode and with a trained part or none."""
    set_up_process()
    (norm, trainable), model = setting, SourceModel.load(work.model).to(work.device)
    adapter = Adapter(model, in_place=True, norm=norm, trainable=trainable or "all")
    images = model.preprocessing.crop(model.preprocessing.resize(work.batch())).to(work.device)
    images = images.contiguous(memory_format=torch.channels_last)
    in_chunks = norm == "frozen" and work.device == "cpu" and work.network != "small_cnn"
    for _ in range(work.steps):
        for chunk in images.split(8 if in_chunks else BATCH):
            statistics = adapter.normalization.applied(model, len(chunk), len(chunk), Ranks())
            with torch.set_grad_enabled(bool(trainable)), work.autocast(), statistics:
                logits = model(chunk).logits
            if trainable:
                logits.sum().backward()
        model.zero_grad()
        watch.lap()


def floor(name: str, work: Workload) -> float:
    section = presets.read_config(presets.find_config(name.partition("@")[0]))["model"]
    norm = section.get("norm", "batch" if name == "source" else "frozen")
    parts = zip(PASSES.get(name, (0, 1)), (None, section.get("trainable", "all")), strict=True)
    return sum(
        count * measure(bare_passes, (norm, part), work)[0] for count, part in parts if count
    )


def _measured(run: Callable, name: Any, work: Workload) -> tuple[float, float]:
    watch.laps.clear()
    if work.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    run(name, work)
    if work.device == "cuda":
        return watch.seconds_per_step, torch.cuda.max_memory_allocated() / 1e9
    return watch.seconds_per_step, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def apart(work: Workload, function: Callable, *args: Any) -> Any:
    """On a CPU, call in a new process, so that no peak or allocator setting carries over."""
    if work.device == "cuda":
        return function(*args)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


@cache
def thresholds(work: Workload) -> tuple[float, float]:
    return apart(work, work.comet_thresholds)


_results: dict[Any, tuple[float, float]] = {}


def measure(run: Callable, name: Any, work: Workload) -> tuple[float, float]:
    """Seconds per step, and the peak in GB: of the process on a CPU, of tensors on a GPU."""
    if (run, name, work) not in _results:
        _results[run, name, work] = apart(work, _measured, run, name, work)
    return _results[run, name, work]


INTERFACES = {
    "cli": through_cli,
    "trainer": through_trainer,
    "step": through_step,
    "plain": through_plain_loop,
}


def cell(interface: str, name: str, work: Workload) -> str:
    labeler_settings(name, work)  # Calibrates here, outside the measured process.
    try:
        seconds, gigabytes = measure(INTERFACES[interface], name, work)
    except InputError as error:
        refusals.add(str(error))
        return "–"
    return f"{_figure(BATCH / seconds)} ({gigabytes:.1f} GB)"


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--presets", nargs="+", default=[*presets.method_names(), "simulated_ce@0.5"])
    add("--networks", nargs="+", default=["small_cnn", "resnet18", "resnet50"])
    add("--classes", nargs="+", type=int, default=[9, 345])
    add("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--precision", choices=["32", "bf16-mixed"], default="32")
    add("--workers", type=int, default=0, help="For our loader and the plain one alike.")
    add("--steps", type=int, help="By default 4 for a ResNet on a CPU, and otherwise 120.")
    add("--compile", action="store_true")
    add("--guide", default=Workload.guide, help="A file with its weights, if there is no network.")
    add("--folder", type=Path, help="Keep the images and models here.")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")

    headings = ["Network", "Classes", "Preset", *args.interfaces, "floor"]
    print("| " + " | ".join(headings) + " |\n" + "|---" * len(headings) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for network, classes in product(args.networks, args.classes):
            steps = args.steps or (4 if args.device == "cpu" and network != "small_cnn" else 120)
            setting = args.device, args.precision, args.workers, args.compile, args.guide
            work = Workload(args.folder or Path(scratch), network, classes, steps, *setting)
            apart(work, work.write)
            for name in args.presets:
                cells = [cell(interface, name, work) for interface in args.interfaces]
                row = [network, classes, name, *cells, _figure(BATCH / floor(name, work))]
                print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print("", *(f"– {reason}" for reason in sorted(refusals)), sep="\n")


if __name__ == "__main__":
    main()
