"""``sfda review`` and ``sfda verdict``."""

import json
import shlex

from sfda.cli.commands import CommandParser


def main(command: str, args: list[str]) -> None:
    parser = CommandParser(command)
    parser.add_argument("run", help="The folder of a finished run.")
    (_review if command == "review" else _verdict)(parser, args)


def _review(parser: CommandParser, args: list[str]) -> None:
    add = parser.add_argument
    add("--count", type=int, default=30, help="How many images to label; by default 30.")
    add(
        "--purpose",
        choices=["learn", "verdict"],
        default="learn",
        help="The most useful images for --data.labels, or a random sample for sfda verdict.",
    )
    add("--labels", nargs="+", default=[], help="Earlier rounds' sheets, if saved elsewhere.")
    options = parser.parse_args(args)

    from sfda.labelling.finished_run import FinishedRun
    from sfda.labelling.review import PAGE, SHEET, review

    done = review(FinishedRun(options.run), options.count, options.purpose, options.labels)
    sheet = str(done.folder / SHEET)
    sheets = [*done.earlier, sheet]
    print(f"Open {done.folder / PAGE}, label its {done.size} images, and save them as {sheet}.")
    if options.purpose == "verdict":
        print("Then run:", shlex.join(["sfda", "verdict", options.run, *sheets]))
    else:
        value = shlex.quote(json.dumps(sheets, ensure_ascii=False) if done.earlier else sheet)
        print(f"Then repeat the fit with a new --run_dir and: --data.labels {value}")


def _verdict(parser: CommandParser, args: list[str]) -> None:
    parser.add_argument("labels", nargs="+", help="The sheets of `sfda review --purpose verdict`.")
    options = parser.parse_args(args)

    from sfda.labelling.finished_run import FinishedRun
    from sfda.labelling.verdict import judge

    print(judge(FinishedRun(options.run), options.labels))
