"""The ``sfda`` command. It imports a command's code only once that command is chosen."""

import sys
from importlib import import_module

from sfda import __version__
from sfda._utils.errors import InputError
from sfda._utils.process import lasting_imports, set_up_process

# Each command's module has `main(command, args)`.
COMMANDS = {
    "demo": ("experiments.demo", "Adapt a digit classifier to handwriting, with no download."),
    "fit": ("cli.run", "Adapt a model to images, or train a source model with --config source."),
    "test": ("cli.run", "Score a frozen model on labelled images."),
    "predict": ("cli.run", "Predict with a frozen model."),
    "review": ("cli.labels", "Pick a run's images that are most worth labelling, on a page."),
    "verdict": ("cli.labels", "Tell from a few labels whether adapting helped."),
    "inspect": ("cli.inspect_data", "Show the classes, counts and unreadable files under a path."),
    "import": ("cli.import_model", "Make a model folder from your own weights."),
    "export": ("cli.export", "Write a model folder as ONNX."),
    "sweep": ("experiments.sweep", "Run a grid of methods, tasks and seeds."),
    "report": ("experiments.report", "Summarise a folder of runs as tables and heat maps."),
    "dashboard": ("cli.dashboard", "Create the ready-made workspace in Weights & Biases."),
}


def main(args: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if args is None else args) or ["--help"]
    if command == "--version":
        return print(__version__)
    if command in ("-h", "--help"):
        lines = [f"  {name:<10} {summary}" for name, (_, summary) in COMMANDS.items()]
        return print("usage: sfda COMMAND [--help] [options]", "", *lines, sep="\n")
    try:
        if command not in COMMANDS:
            raise InputError(f"No command {command!r}. The commands are {', '.join(COMMANDS)}.")
        set_up_process()
        with lasting_imports():
            module = import_module(f"sfda.{COMMANDS[command][0]}")
        return module.main(command, rest)
    except (InputError, OSError) as error:
        print("sfda: error:", *str(error).split(), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


if __name__ == "__main__":
    main()
