"""``sfda import``: from weights to a model folder."""

from pathlib import Path

from sfda._utils.errors import InputError, abbreviate
from sfda.cli.commands import CommandParser, model_options


def main(command: str, args: list[str]) -> None:
    parser = CommandParser(command)
    parser.add_argument(
        "source", help="A file of weights, a SHOT folder, or a timm or transformers model."
    )
    parser.add_argument("folder", type=Path, help="The model folder to write.")
    parser.add_model_options()
    parser.add_argument("--overwrite", action="store_true", help="Replace a model in the folder.")
    options = parser.parse_args(args)

    from sfda.models import import_model
    from sfda.models.architecture import CUSTOM
    from sfda.models.folder import CONFIG

    if (options.folder / CONFIG).exists() and not options.overwrite:
        raise InputError(f"{options.folder} holds a model. Name another, or pass --overwrite.")
    model = import_model(options.source, **model_options(options))
    model.save(options.folder, options.overwrite)
    print(f"Network: {model.architecture.backbone}, with {model.feature_dim} features")
    print(f"Classes ({model.num_classes}): {abbreviate(model.class_names, 10)}")
    print(f"Preprocessing: {model.preprocessing}")
    print(f"The model is in {options.folder}")
    if model.architecture.backbone == CUSTOM:
        print(f"Use it with --model.network {options.network or 'my_file.MyNet'}")
