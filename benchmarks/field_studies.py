"""What the field suite measures on one pair. Each study yields rows of scores, in percent."""

import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import fields
from tempfile import TemporaryDirectory
from typing import Any

import torch
from field_pairs import DEVICE, mixed_precision
from field_streams import Domain, Stream, rejecting_only_if_open, score, unadapted
from torch import Tensor, nn

from sfda import Adapter, SourceModel, presets
from sfda.labelling.selection import choose
from sfda.memory import LabelPropagation
from sfda.models.hugging_face import load_zero_shot
from sfda.propagation import Settings
from sfda.types import NO_LABEL, UNKNOWN, Activations, Batch, Outputs

Rows = Iterator[dict[str, Any]]
SIGLIP = "google/siglip-base-patch16-224"

# For each setting, a value that turns its stage off or, where there is none, changes it by far.
ABLATIONS = {
    "duplicate_cosine": 1.0, "neighbours": 4, "rank_decay": 0, "agreement_weight": 0,
    "confidence_weight": 0, "guide_share": 0, "few_classmates": 0, "anchoring": 1,
    "balance_by_spread": 0, "balance_by_agreement": 0, "sharpness": 1, "centroid_weight": 0,
    "presence_weight": 0, "own_weight": 0, "unknown_bias": 4.1, "known_by_confidence": 0,
    "known_by_neighbours": 0, "known_by_centroid": 0, "known_by_agreement": 0,
    "known_while_short": 0, "known_while_sparse": 0, "width": 32,
}  # fmt: skip
assert set(ABLATIONS) <= {field.name for field in fields(Settings)}


def streams(domain: Domain) -> Rows:
    """Every kind of stream, with no option, without the guide, and with the unknown share given."""
    variants = {"no guide": {"guide": None}, "share given": {}}
    return _online(domain, variants)


def ablation(domain: Domain) -> Rows:
    """Every kind of stream, with one setting changed at a time."""
    variants: dict[str, dict[str, Any]] = {
        f"{name} {value}": {"memories": {"evidence": LabelPropagation(**{name: value})}}
        for name, value in ABLATIONS.items()
    }
    return _online(domain, variants)


def handover(domain: Domain) -> Rows:
    """Held-out images, by `auto` with its private state and by the model folder that it leaves."""
    auto = _auto(domain)
    for name, stream in _some(domain, "closed", "partial", "open 35%", "long tail", "one class"):
        _run(auto, stream)
        with TemporaryDirectory() as folder:
            auto.save(folder)
            plain = Adapter.load(folder)
        held = _held_out(domain, stream)
        yield _frozen(domain, held, name, "private state", auto)
        yield _frozen(domain, held, name, "model folder", plain)
        if name == "partial":
            labels = domain.held_out.labels
            is_absent = ~torch.isin(labels, stream.labels) & (labels < domain.model.num_classes)
            absent = domain.held_out.take(is_absent.nonzero()[:160, 0])
            yield _frozen(domain, absent, name, "model folder, absent classes", plain)


def preset(name: str, most_epochs: int, domain: Domain) -> Rows:
    """Held-out images, by a preset at its own settings, after 320 images for its epochs.

    Like the unadapted model, a published method rejects only where images are unknown.
    """
    config = presets.read_config(presets.find_config(name))
    epochs = min(config.get("trainer", {}).get("max_epochs", 1), most_epochs)
    model = _with_source_statistics(domain) if name == "owttt" else deepcopy(domain.model)
    batch_size = config.get("data", {}).get("batch_size", 64)
    for kind, whole in _some(domain, "closed", "open 35%"):
        stream, options = whole.first(320), presets.method_options(name)
        if name not in ("auto", "distil"):
            options = rejecting_only_if_open(options, stream, domain.model.num_classes)
        size, start = len(stream.labels), time.process_time()
        adapter = Adapter(model.to(DEVICE), num_samples=size, **options)
        images = stream.images.to(DEVICE)
        for epoch in range(epochs):
            if adapter.full_pass_readers(epoch):
                in_order = (Batch(images[ids], ids) for ids in torch.arange(size).split(64))
                with mixed_precision(DEVICE):
                    adapter.survey(adapter.full_dataset_pass(in_order), epoch, epoch / epochs)
            order = torch.randperm(size, generator=domain.random)
            for done, ids in enumerate(batches := order.split(batch_size), start=1):
                progress = (epoch + done / len(batches)) / epochs
                batch = Batch(images[ids], ids)
                with mixed_precision(DEVICE):
                    adapter.adapt(batch, adapter.optimization.optimize, epoch, progress)
        seconds = time.process_time() - start
        yield _frozen(domain, _held_out(domain, stream), kind, name, adapter) | {"seconds": seconds}


def labels(domain: Domain) -> Rows:
    """The other images of a stream, after a first pass, some labels, and a second pass."""
    auto, called = _auto(domain), [*domain.model.class_names, UNKNOWN]
    for name, stream in _some(domain, "closed", "partial", "open 35%"):
        if len(stream.labels) <= 60:  # No other image would be left.
            continue
        outputs, first = _run(auto, stream)
        logits = torch.cat([batch.logits for batch in outputs])
        yield _row(stream, logits, first, name, "0 labels")
        embeddings = nn.functional.normalize(torch.cat(list(map(auto.predictor.embed, outputs))))
        chosen = {f"{count} chosen": choose(embeddings, count) for count in (10, 30, 60)}
        chosen["30 random"] = torch.randperm(len(logits), generator=domain.random)[:30]
        chosen["30 chosen, 3 wrong"] = chosen["30 chosen"]
        for variant, rows in chosen.items():
            given = stream.labels[rows]
            for place in range(0, 30, 10) if "wrong" in variant else ():
                given[place] = domain.pool.labels[domain.pool.labels != given[place]][place]
            taught = (
                domain.model.preprocessing.crop(stream.images[rows]),
                [called[i] for i in given],
            )
            others = stream._replace(labels=stream.labels.index_fill(0, rows, NO_LABEL))
            yield _row(others, logits, _run(auto, stream, taught)[1], name, variant)


def names(domain: Domain) -> Rows:
    """With a guide that reads the class names, with numbers for names, and zero-shot alone."""
    auto, named = _auto(domain), _auto(domain, guide=SIGLIP)
    numbers = [f"class_{index:02}" for index in range(domain.model.num_classes)]
    texts = load_zero_shot(SIGLIP, numbers)[1]
    for name, stream in _some(domain, "closed", "open 35%"):
        outputs, predicted = _run(named, stream)
        logits = torch.cat([batch.logits for batch in outputs])
        zero_shot = torch.cat([batch.views["guide"].logits for batch in outputs])
        yield _row(stream, logits, _run(auto, stream)[1], name, "auto")
        yield _row(stream, logits, predicted, name, "names")
        yield _row(stream, logits, unadapted(zero_shot, stream.labels), name, "zero-shot")
        for batch in outputs:
            guide = batch.views["guide"]
            guide.logits.copy_(nn.functional.normalize(guide.features) @ texts.T)
        yield _row(stream, logits, _replay(named, outputs), name, "numbers for names")


def _online(domain: Domain, variants: dict[str, dict[str, Any]]) -> Rows:
    """The variants differ in no network, so they read the outputs of one Adapter's steps."""
    auto = _auto(domain)
    others = {name: Adapter.from_preset("auto", domain.model, **o) for name, o in variants.items()}
    for name, stream in domain.streams():
        outputs, predicted = _run(auto, stream)
        logits = torch.cat([batch.logits for batch in outputs])
        yield _row(stream, logits, predicted, name, "auto")
        for variant, other in others.items():
            if variant == "share given":
                other.predictor.threshold = auto.predictor.threshold
                other.predictor.expect_unknown(stream.unknown_share(domain.model.num_classes))
            yield _row(stream, logits, _replay(other, outputs), name, variant)


def _replay(adapter: Adapter, outputs: list[Outputs]) -> Tensor:
    adapter.mark_start()
    adapter.reset()
    found = []
    for batch in outputs:
        adapter.memories["reservoir"].observe(batch)
        found.append(adapter.predictor(batch).labels)
    return torch.cat(found)


def _auto(domain: Domain, **options: Any) -> Adapter:
    adapter = Adapter.from_preset("auto", domain.model, **options)
    adapter.mark_start()
    _remember_frozen_networks(adapter)
    return adapter


def _run(adapter: Adapter, stream: Stream, taught: Any = None) -> tuple[list[Outputs], Tensor]:
    adapter.reset()
    if taught:
        adapter.teach(*taught)
    steps = [
        adapter.adapt(Batch(stream.images[ids], ids), adapter.optimization.optimize)
        for ids in torch.arange(len(stream.labels)).split(stream.batch_size)
    ]
    return [step.outputs for step in steps], torch.cat([step.prediction.labels for step in steps])


def _remember_frozen_networks(adapter: Adapter) -> None:
    """Streams share most of their images, and a frozen network need see each only once."""
    guide = [adapter.named_memories["guide"].network] if adapter.guide else []
    for network in [*guide, adapter.model]:
        network.__class__ = _remembering(network)


def _remembering(network: nn.Module) -> type:
    kind, seen = type(network), {}

    def forward(self: nn.Module, images: Tensor) -> Activations:
        if self is not network:  # A copy, which may have changed.
            return kind.forward(self, images)
        keys = [hash(image.numpy().tobytes()) for image in images]
        if new := [row for row, key in enumerate(keys) if key not in seen]:
            for row, *values in zip(new, *kind.forward(self, images[new]), strict=True):
                seen[keys[row]] = values
        return Activations(*map(torch.stack, zip(*(seen[key] for key in keys), strict=True)))

    return type(kind.__name__, (kind,), {"forward": forward})


@torch.no_grad()
def _with_source_statistics(domain: Domain) -> SourceModel:
    """Those of the source images that were held out of its training."""
    model, home = deepcopy(domain.model), domain.at_home
    assert home is not None
    features = torch.cat(
        [model(x).features for x in model.preprocessing.crop(home.images).split(32)]
    )
    members = nn.functional.one_hot(home.labels, model.num_classes).float()
    model.prototypes = nn.functional.normalize(members, p=1, dim=0).T @ features
    model.feature_mean, model.feature_covariance = features.mean(0), features.T.cov(correction=0)
    return model


def _some(domain: Domain, *names: str) -> list[tuple[str, Stream]]:
    return [(name, stream) for name, stream in domain.streams() if name in names]


def _held_out(domain: Domain, stream: Stream) -> Stream:
    """Other images of the stream's classes."""
    return domain.held_out.take(
        torch.isin(domain.held_out.labels, stream.labels).nonzero()[:320, 0]
    )


@torch.no_grad()
def _frozen(domain: Domain, held: Stream, name: str, variant: str, adapter: Adapter) -> dict:
    batches = domain.model.preprocessing.crop(held.images).split(32)
    logits = torch.cat([domain.model(images).logits for images in batches])
    predicted = torch.cat([adapter.predict(images).labels.cpu() for images in batches])
    return _row(held, logits, predicted, name, variant)


def _row(stream: Stream, logits: Tensor, predicted: Tensor, name: str, variant: str) -> dict:
    labels, num_classes = stream.labels, logits.shape[1]
    return {
        "stream": name,
        "variant": variant,
        "unadapted": score(unadapted(logits, labels), labels, num_classes),
        "score": score(predicted, labels, num_classes),
        "rejected": 100 * (predicted == num_classes).float().mean().item(),
    }


STUDIES: dict[str, Callable[[Domain], Rows]] = {
    study.__name__: study for study in (streams, ablation, handover, labels, names)
}
