"""What the small commands share. It imports no torch, so that ``--help`` answers at once."""

import argparse
from functools import partial
from typing import Any, NoReturn

from sfda.__main__ import COMMANDS
from sfda._utils.errors import InputError
from sfda.cli.arguments import read_names


class CommandParser(argparse.ArgumentParser):
    def __init__(self, command: str) -> None:
        super().__init__(prog=f"sfda {command}", description=COMMANDS[command][1])

    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def add_setting(self, setting: str, **options: Any) -> None:
        """Take a setting of ``sfda fit`` under its own name, or without its section."""
        name = setting.partition(".")[2]
        self.add_argument(f"--{name}", f"--{setting}", dest=name, **options)

    def add_class_order(self, setting: str, purpose: str) -> None:
        forms = "a list such as '[cat,dog]', a text file, a model folder, or an order such as visda"
        read = partial(read_names, setting=setting)
        self.add_setting(setting, type=read, help=f"{purpose}: {forms}.")

    def add_model_options(self) -> None:
        """Add the options that ``model_options`` reads."""
        add = self.add_setting
        add("model.network", help="A timm name, torchvision:NAME, small_cnn, or my_file.MyNet.")
        self.add_class_order("model.class_names", "For weights, the classes in their order")
        self.add_class_order("model.classes", "Predict only among these classes")
        add("model.image_size", type=pixels, help="The network's input: 96, or '[64,256]'.")
        add("model.mean", type=numbers, help="Such as 0.5 or '[0.49,0.46,0.41]'.")
        add("model.std", type=numbers, help="Likewise.")
        add("model.margin", type=pixels, help="Resize to this much more, then crop the centre.")
        add("model.keep_aspect", type=boolean, help="Crop the longer side, and do not squeeze.")
        add("model.interpolation", choices=("bilinear", "bicubic", "nearest"))
        add("model.flips", type=boolean, help="Whether augmentations may mirror an image.")
        add("model.channels", type=int, help="1 for a network that reads grey images.")


def model_options(options: argparse.Namespace) -> dict[str, Any]:
    """The keywords for ``import_model``."""
    from sfda.models.importing import MODEL_OPTIONS

    return {name: vars(options)[name] for name in MODEL_OPTIONS}


def numbers(text: str) -> list[float]:
    return [float(part) for part in text.strip("[]() ").split(",")]


def pixels(text: str) -> list[int]:
    return [int(part) for part in text.strip("[]() ").split(",")]


def boolean(text: str) -> bool:
    return bool(["false", "true"].index(text.lower()))
