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
        self.add_setting("model.network", help="A timm name, torchvision:NAME, or my_file.MyNet.")
        self.add_class_order("model.class_names", "For weights, the classes in their order")
        self.add_setting("model.image_size", type=int, help="The side of the network's input.")
        self.add_setting("model.mean", type=numbers, help="Such as 0.5 or '[0.49,0.46,0.41]'.")
        self.add_setting("model.std", type=numbers, help="Likewise.")


def model_options(options: argparse.Namespace) -> dict[str, Any]:
    """The keywords for ``import_model``."""
    return {k: vars(options)[k] for k in ("network", "class_names", "image_size", "mean", "std")}


def numbers(text: str) -> list[float]:
    return [float(part) for part in text.strip("[]() ").split(",")]
