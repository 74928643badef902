"""``sfda export``: from a model folder to an ONNX file."""

from pathlib import Path

from sfda._utils.errors import InputError
from sfda.cli.commands import CommandParser


def main(command: str, args: list[str]) -> None:
    parser = CommandParser(command)
    parser.add_argument("folder", type=Path, help="A model folder.")
    parser.add_argument("file", type=Path, nargs="?", help="By default, FOLDER/model.onnx.")
    parser.add_setting("model.network", help="A custom network, such as my_file.MyNet.")
    parser.add_setting("model.image_size", type=int, help="For a model that states none.")
    parser.add_setting("model.threshold", type=float, help="Instead of the stored threshold.")
    options = parser.parse_args(args)
    file = options.file or options.folder / "model.onnx"
    if file.suffix != ".onnx":
        raise InputError(f"The file's name must end in .onnx, got {file}.")

    from sfda.adapter import Adapter
    from sfda.export import export_onnx
    from sfda.models import import_model
    from sfda.models.folder import read_config

    read_config(options.folder)  # Other sources come in through `sfda import`.
    model = import_model(options.folder, options.network, image_size=options.image_size)
    adapter = Adapter.load(options.folder, model, threshold=options.threshold)
    exported = export_onnx(adapter, file)
    print(f"Input: {exported.input}")
    print(f"Outputs: {', '.join(exported.outputs)}")
    for part in exported.left_out:
        print(f"Left out: {part}")
    print(f"Wrote {file}, on which onnxruntime agrees with PyTorch.")
