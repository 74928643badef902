"""How many harmful runs on the field suite raise the alarm, and how many helpful ones do.

Each run is a seeded draw of a stream, a preset and a multiple of its learning rate, with the guard
on the step's size off. Its predictions are cached, so that a change of rule takes seconds to judge.
"""

import random
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from field_pairs import DEVICE, PAIRS, SMALL_CNN, source_model
from field_streams import Domain, Stream, rejecting_only_if_open, score, unadapted

import sfda
from sfda import Adapter, SourceModel, presets
from sfda.reporting.collapse import compare
from sfda.reporting.health import ENOUGH_IMAGES, WINDOW

PRESETS = ["bn", "tent", "roid", "comet", "gmm"]
FACTORS = [0.1, 1, 1, 10, 100]
STREAMS = ["closed", "closed", "partial", "open 35%", "open-partial", "long tail", "sorted",
           "one class", "no shift"]  # fmt: skip
BATCH, PHOTOS = 32, 384  # Streams of photos are cut short.
# How many runs each pair gets. The rule is chosen on those whose networks are small.
TUNING = {"usps-mnist": 60, "mnist-mnistm": 60, "mnist-mnistm-ours": 60, "mnist-usps": 60,
          "mnistm-usps": 60, "photo-cartoon": 30, "ucm-rsscn7": 30, "sketch-cartoon": 30,
          "grocery": 30, "flowers": 30, "imagenet-amazon": 20}  # fmt: skip
UNTOUCHED = {name: 30 for name, pair in PAIRS.items() if pair.untouched}
HARM = 15  # Points below the unadapted model.


def record_pair(name: str, root: Path, models: Path, count: int) -> list[dict[str, Any]]:
    pair, model = PAIRS[name], source_model(name, root, models, seed=0).to(DEVICE)
    streams = dict(Domain(pair, root, model, seed=0).streams())
    grid = [(s, p, f) for s in STREAMS if s in streams for p in PRESETS for f in FACTORS]
    random.Random(name).shuffle(grid)
    distinct = dict.fromkeys((s, p, 0 if p == "bn" else f) for s, p, f in grid)
    runs, source = [], {}
    for kind, preset, factor in list(distinct)[:count]:
        stream = streams[kind]
        if pair.backbone != SMALL_CNN and len(stream.labels) > PHOTOS:
            stream = stream.take(torch.linspace(0, len(stream.labels) - 1, PHOTOS).long())
        if kind not in source:
            with torch.no_grad():
                batches = map(model, stream.images.to(DEVICE).split(BATCH))
                logits, _, embeddings = map(torch.cat, zip(*batches, strict=True))
            source[kind] = {"source_logits": logits, "source_embeddings": embeddings.half()}
        run = {"pair": name, "stream": kind, "preset": preset, "factor": factor}
        run |= {"truth": stream.labels, **source[kind]}
        runs.append(run | record_run(model, stream, preset, factor))
    return runs


def record_run(model: SourceModel, stream: Stream, preset: str, factor: float) -> dict[str, Any]:
    options = presets.method_options(preset) | {"max_step": None}
    options["lr"] *= factor
    adapter = Adapter(model, **rejecting_only_if_open(options, stream, model.num_classes))
    found = [adapter.step(images) for images in stream.images.split(BATCH)]
    fields = ("labels", "argmax")
    return {name: torch.cat([getattr(one, name) for one in found]) for name in fields}


def judge(run: dict[str, Any]) -> dict[str, Any]:
    """The run's gain, and whether the rule holds after any batch."""
    logits, truth = run["source_logits"], run["truth"]
    confidence, classes = logits.softmax(dim=1).max(dim=1)
    columns = run["argmax"], classes, confidence, run["source_embeddings"].float()
    ends = [*range(ENOUGH_IMAGES, len(truth), BATCH), len(truth)]
    alarm = any(compare(*(rows[:end][-WINDOW:] for rows in columns)).collapsed for end in ends)
    before, after = (
        score(labels, truth, logits.shape[1])
        for labels in (unadapted(logits, truth), run["labels"])
    )
    return {"pair": run["pair"], "score": after, "gain": after - before, "alarm": alarm}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), help="The images' root.")
    parser.add_argument("--models", type=Path, default=Path("runs/field"), help="Source models.")
    parser.add_argument("--cache", type=Path, default=Path("runs/alarm"), help="Recorded runs.")
    parser.add_argument("--untouched", action="store_true", help="Use the pairs set aside.")
    options, rows = parser.parse_args(), []
    sfda.keep_freed_memory()
    options.cache.mkdir(parents=True, exist_ok=True)
    for name, count in (UNTOUCHED if options.untouched else TUNING).items():
        if not (file := options.cache / f"{name}.pt").exists():
            torch.save(record_pair(name, options.data, options.models, count), file)
        rows += map(judge, torch.load(file, "cpu"))
    runs = pd.DataFrame(rows)
    groups = {f"lose {HARM} points": -HARM, f"lose {2 * HARM} points": -2 * HARM}
    chosen = {name: runs.gain <= most for name, most in groups.items()} | {"gain": runs.gain > 0}
    print(f"{len(runs)} runs")
    for name, rows_of in chosen.items():
        print(f"{name}: {runs.alarm[rows_of].sum()} alarms in {rows_of.sum()}")
    print("False alarms:", runs[runs.alarm & chosen["gain"]].round(1).to_string(), sep="\n")


if __name__ == "__main__":
    main()
