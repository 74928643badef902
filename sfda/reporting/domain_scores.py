"""The scores of each domain of a stream."""

from copy import copy
from typing import Any

import torch

from sfda.data import DomainImages, ImageSet
from sfda.reporting.record import Record


def domain_scores(record: Record, images: ImageSet) -> dict[str, Any]:
    """The ``per_domain`` entry of results.json; nothing unless ``images`` have domains."""
    if not isinstance(images, DomainImages):
        return {}
    seen, scores = record.columns["seen"], {}
    domains = torch.tensor(images.domains, device=seen.device)
    for index, name in enumerate(images.domain_names):
        part = copy(record)
        part.columns = record.columns | {"seen": seen & (domains == index)}
        if size := len(part):
            scores[name] = {"n_samples": size, "metrics": part.metrics()}
            if source := part.metrics("source_"):
                scores[name]["source_metrics"] = source
    return {"per_domain": scores}
