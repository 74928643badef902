"""``sfda export``: from a model folder to the user's own network, or to ONNX."""

from pathlib import Path

from sfda._utils.errors import InputError
from sfda.cli.commands import CommandParser, pixels


def main(command: str, args: list[str]) -> None:
    parser = CommandParser(command)
    parser.add_argument("folder", type=Path, help="A model folder.")
    parser.add_argument(
        "file",
        type=Path,
        nargs="?",
        help="Ends in .pt, .safetensors or .onnx. By default, FOLDER/model.onnx.",
    )
    parser.add_setting("model.network", help="A custom network, such as my_file.MyNet.")
    parser.add_class_order("model.classes", "Predict only among these classes")
    parser.add_setting("model.image_size", type=pixels, help="For a model that states none.")
    parser.add_argument("--overwrite", action="store_true", help="Replace a file of weights.")
    parser.add_setting("model.threshold", type=float, help="Instead of the stored threshold.")
    options = parser.parse_args(args)
    file = options.file or options.folder / "model.onnx"
    is_onnx = file.suffix.lower() == ".onnx"
    if not is_onnx and file.suffix.lower() not in (".pt", ".pth", ".safetensors"):
        raise InputError(f"The file's name must end in .pt, .safetensors or .onnx, got {file}.")

    from sfda.adapter import Adapter
    from sfda.export import export_onnx, export_weights
    from sfda.models import import_model
    from sfda.models.folder import WEIGHTS, read_config

    read_config(options.folder)  # Other sources come in through `sfda import`.
    if file.resolve() == (options.folder / WEIGHTS).resolve():
        raise InputError(f"{file} is the model folder's own file. Name another.")
    if file.exists() and not (is_onnx or options.overwrite):  # It may be the user's only copy.
        raise InputError(f"{file} exists. Name another, or pass --overwrite.")
    choices = {"classes": options.classes, "image_size": options.image_size}
    model = import_model(options.folder, options.network, **choices)
    adapter = Adapter.load(options.folder, model, threshold=options.threshold)
    exported = (export_onnx if is_onnx else export_weights)(adapter, file)
    print(f"Input: {exported.input}")
    print(f"Outputs: {', '.join(exported.outputs)}")
    for part in exported.left_out:
        print(f"Left out: {part}")
    print(f"Wrote {file}{', on which onnxruntime agrees with PyTorch' if is_onnx else ''}.")
