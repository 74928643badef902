"""What ``sfda review`` and ``sfda verdict`` read from a run folder."""

import csv
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sfda._utils.errors import InputError
from sfda._utils.files import check_format
from sfda.data import ImageSet, PixelFormat
from sfda.data.decoding import file_of
from sfda.data.fingerprints import find_copies
from sfda.labelling.sheet import check_consistent, read_sheet, unguard
from sfda.reporting.record import EMBEDDINGS_FORMAT
from sfda.reporting.run_folder import RunFolder

Entry = tuple[str, list[int], str]
"""An image of a sheet: its path there, its rows in predictions.csv, and its label or ""."""


class FinishedRun:
    """The rows of a run's predictions.csv, with their embeddings and images."""

    def __init__(self, path: str | Path) -> None:
        self.folder = RunFolder(path)
        if not (self.folder.results.exists() and self.folder.predictions.exists()):
            raise InputError(f"{path} holds no finished run. Name the --run_dir of `sfda fit`.")
        self.class_names, self.embeddings = self._read_embeddings()
        with self.folder.predictions.open(
            encoding="utf-8", errors="surrogateescape", newline=""
        ) as file:
            columns = {column[0]: column[1:] for column in zip(*csv.reader(file), strict=False)}
        if "prediction" not in columns or len(columns.get("path", ())) != len(self.embeddings):
            raise InputError(f"{self.folder.predictions} was edited. Repeat the run to restore it.")
        self.paths = columns["path"]
        self.predictions, self.unadapted, self.given = (
            [unguard(cell) for cell in columns.get(title, ())]
            for title in ("prediction", "source_prediction", "given_label")
        )

    @cached_property
    def data_settings(self) -> dict[str, Any]:
        return yaml.safe_load(self.folder.config.read_bytes()).get("data", {})

    @cached_property
    def files(self) -> list[str]:
        """The images' paths from here. The run's own are from where it was started."""
        first = next(file_of(p) for p, a in zip(self.paths, self.predictions, strict=True) if a)
        for start in ("", *map(str, self.folder.path.absolute().parents)):
            if os.path.isfile(os.path.join(start, first)):
                return [os.path.join(start, path) for path in self.paths]
        raise InputError(f"Cannot find {first}. Go to the directory in which the run was started.")

    def images(self, rows: list[int]) -> ImageSet:
        """Some of the images, to be read as the run read them."""
        settings = PixelFormat(*map(self.data_settings.get, ("pixel_range", "alpha")))
        found = ImageSet(sorted(self.files), []).settled(settings).pixel_format
        return ImageSet([self.files[row] for row in rows], [None] * len(rows), pixel_format=found)

    def entries(self, sheet: str | Path) -> list[Entry]:
        """Find a sheet's images among the run's: a table's by path, a folder's by content."""
        written, rows = read_sheet(sheet), dict[str, list[int]]()
        if os.path.isdir(sheet):
            copies = [path for path, _ in written]
            originals = find_copies(copies, [*copies, *self.files])
            keys, own_keys = (
                [originals.get(path, path) for path in copies],
                map(originals.get, self.files),
            )
        else:
            keys, own_keys = [_key(path) for path, _ in written], map(_key, self.paths)
        check_consistent([(key, label) for key, (_, label) in zip(keys, written, strict=True)])
        for row, key in enumerate(own_keys):
            if key is not None:
                rows.setdefault(key, []).append(row)
        return [
            (p, rows.get(key, []), label) for key, (p, label) in zip(keys, written, strict=True)
        ]

    def _read_embeddings(self) -> tuple[list[str], Tensor]:
        file = self.folder.embeddings
        try:
            with safe_open(file, "pt") as content:
                facts = {key: json.loads(text) for key, text in (content.metadata() or {}).items()}
                check_format(facts, file, EMBEDDINGS_FORMAT)
                return facts["class_names"], content.get_tensor("embeddings")
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{file} is missing or damaged. Any run on a source model writes it: "
                "repeat that run with --overwrite."
            ) from error


def _key(path: str) -> str:
    return os.path.abspath(path.replace("\\", "/"))
