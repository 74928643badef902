import csv
import json
import shutil
import statistics
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from helpers import run
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_hex

from sfda._utils.errors import InputError
from sfda.experiments import report, tables
from sfda.experiments.heat_maps import heat_maps
from sfda.experiments.results import MARKS, read_runs


def write_run(variant, shift, seed, score, grid=None, sweep="s", settings="", pair="p", **results):
    """A finished run. Its accuracy counts for pda, and its H-score for the other shifts."""
    opened = {"accuracy": 0.0, "unknown_accuracy": 1.0, "h_score": score}
    metrics = ({"accuracy": score} if shift == "pda" else opened) | results.pop("more", {})
    place = len(list(Path("runs").glob("*")))
    cell = {"sweep": sweep, "place": place, "pair": pair, "shift": shift, "variant": variant}
    cell |= {"grid": grid or {}, "seed": seed, "settings": settings}
    content = {"format": 1, "metrics": metrics, "oracle": False, "uses_source": False, "cell": cell}
    (folder := Path(f"runs/{place}")).mkdir(parents=True)
    (folder / "config.yaml").touch()
    (folder / "results.json").write_text(json.dumps(content | {"share_unknown": 0} | results))


def reported(*args, name="s"):
    report.main("report", ["runs", *args])
    with Path(f"runs/report/{name}.csv").open(newline="") as file:
        return {(row["method"], row["column"]): row for row in csv.DictReader(file)}


def test_tables_hold_a_worked_case(capsys):
    for seed, (pda, oda) in enumerate([(0.5, 0.3), (0.7, 0.5), (0.9, None)]):
        for shift, score, source in [("pda", pda, 0.2), ("oda", oda, 0.1 * seed)]:
            write_run("source_only", shift, seed, source)
            if score:
                write_run("ce", shift, seed, score, {"model.lr": "1e-3"}, oracle=True)
    rows = reported()
    assert capsys.readouterr().out.splitlines()[2:10] == [
        "| Method | p_pda | p_oda | Mean | Gain | n |",
        "| --- | --: | --: | --: | --: | --: |",
        "| source_only | 20.0 ± 0.0 | 10.0 ± 10.0 | 15.0 ± 5.0 |  | 3 |",
        "| ce lr=1e-3 † | 70.0 ± 20.0 | 40.0 ± 14.1 (n=2) | 50.0 ± 14.1 (n=2) "
        "| 37.5 ± 10.6 (n=2) | 3 |",
        "",
        "† reads true target labels.",
        "",
        "source_only is the unadapted model's argmax.",
    ]
    gain = rows["ce lr=1e-3", "Gain"]
    assert float(gain["deviation"]) == pytest.approx(statistics.stdev([30, 45]), abs=1e-4)
    assert (gain["n"], gain["oracle"]) == ("2", "True")
    assert float(reported("--by", "pair")["ce lr=1e-3", "p"]["mean"]) == 50


def test_the_source_row_comes_from_the_runs_own_scores_and_follows_the_metric():
    scores = {"source_metrics": {"accuracy": 0.25}, "source_holdout": {"accuracy": 0.125}}
    write_run("m", "pda", 0, 0.5, holdout={"accuracy": 0.75}, share_unknown=0.1, **scores)
    for metric, expected in {
        "metrics": [25, 50, 25],
        "holdout.accuracy": [12.5, 75, 62.5],
        "share_unknown": [10],
    }.items():
        assert [float(row["mean"]) for row in reported("--metric", metric).values()] == expected
    with pytest.raises(InputError, match="no finished run with 'nothing'"):
        reported("--metric", "nothing")


@pytest.mark.parametrize("own_runs", [True, False])
def test_the_baseline_is_the_argmax_unless_images_are_unknown(own_runs, capsys):
    for shift, rejecting, argmax in [("pda", 0.1, 0.6), ("oda", 0.3, 0.7)]:
        source = {"accuracy": rejecting, "h_score": rejecting, "argmax_accuracy": argmax}
        if own_runs:
            more = {"argmax_accuracy": argmax}
            write_run("source_only", shift, 0, rejecting, more=more, share_unknown=0.8)
        write_run("m", shift, 0, 0.5, source_metrics={} if own_runs else source)
    reported()
    printed = capsys.readouterr().out
    assert printed.splitlines()[4:7] == [
        "| source_only | 60.0 | 30.0 ° | 45.0 ° |  | 1 |",
        "| source_only argmax | 60.0 | 70.0 | 65.0 |  | 1 |",
        "| m | 50.0 | 50.0 | 50.0 | 5.0 | 1 |",
    ]
    assert "it rejects by entropy" in printed
    closed = reported("--only", "/[01]$" if own_runs else "/0$")
    assert [float(row["mean"]) for row in closed.values()] == [60, 50, -10]


def test_every_format_marks_what_a_method_did_or_used():
    write_run("plain", "pda", 0, 0.4, health={"step_scale": 0.5})
    write_run("a", "pda", 0, 0.5, guide="vit", share_unknown=0.1)
    write_run("b", "pda", 0, 0.6, guide="=big", n_given=30, uses_source=True)
    marks = [[row[key] for key in MARKS] for row in reported().values()]
    assert marks == [
        ["False", "False", "False", "", "0", "True"],
        ["False", "False", "True", "vit", "0", "False"],
        ["False", "True", "False", "'=big", "30", "False"],
    ]
    markdown, latex = (Path(f"runs/report/s.{suffix}").read_text() for suffix in ("md", "tex"))
    for text in ("| plain ¶ |", "| a ° §1 |", "| b ‡ §2 (30 labels) |", "§1 is guided by vit."):
        assert text in markdown
    assert r"b\textsuperscript{\ddag{} \S{}2 (30 labels)} &" in latex


def write_paper_table():
    for shift, scores in {"pda": (0.5, 0.6, 0.9), "oda": (0.4, 0.3, 0.9)}.items():
        for variant, score in zip(("source_only", "m", "o"), scores, strict=True):
            write_run(variant, shift, 0, score, pair="a-b", oracle=variant == "o")
    reported()
    return Path("runs/report/s.tex").read_text()


def test_latex_has_a_caption_readable_headers_and_the_best_in_bold():
    latex = write_paper_table()
    assert r"\caption{H-score, or accuracy without unknown classes, in \%." in latex
    assert r"\multicolumn{2}{c}{a $\rightarrow$ b}" in latex
    assert "Method & PDA & ODA & Mean & Gain & n" in latex
    assert r"source only & 50.0 & \textbf{40.0} & \textbf{45.0} &" in latex
    assert r"m & \textbf{60.0} & 30.0 & \textbf{45.0} &" in latex
    assert r"o\textsuperscript{\dag{}} & 90.0 & 90.0 & 90.0 &" in latex
    reported("--metric=share_unknown")
    assert "textbf" not in Path("runs/report/s.tex").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_compiles():
    write_run("[a]_ 50% & \\x{", "pda", 0, 0.5, pair="a-b", guide="a_b", share_unknown=1.0)
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    Path("paper.tex").write_text(start + write_paper_table() + r"\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, timeout=120)
    assert "Overfull" not in Path("paper.log").read_text()


def test_settings_are_chosen_on_the_tuning_tasks_alone(capsys):
    # The third rate has the best mean only because its run on the hard seed is missing.
    for lr, tuning, score in [(1, [0.5, 0.1], 0.9), (2, [0.7, 0.2], 0.3), (3, [0.6], 0.8)]:
        write_run("m", "pda", 0, score, {"lr": lr}, share_unknown=lr / 10)
        for seed, value in enumerate(tuning):
            write_run("m", "oda", seed, value, {"lr": lr}, share_unknown=1 / lr)
    for metric, expected in [("metrics", 30), ("share_unknown", 20)]:
        rows = reported("--choose_on=oda", f"--metric={metric}")
        assert {key: float(row["mean"]) for key, row in rows.items()} == {
            ("m lr=2", "p_pda"): expected
        }
    assert "p_oda. Searched: m lr=2 (best of 3)" in capsys.readouterr().out
    assert "(best of 3)" in Path("runs/report/s.tex").read_text()
    for pattern, message in [
        ("p", "No finished run is left"),
        ("x", "no finished run on a tuning"),
    ]:
        with pytest.raises(InputError, match=message):
            reported("--choose_on", pattern)


def test_sweeps_stay_apart_unless_asked_and_so_do_runs_of_other_settings(capsys):
    for sweep, score in [("s", 0.2), ("t", 0.4)]:
        write_run("source_only", "pda", 0, 0.1, sweep=sweep)
        write_run("m", "pda", 0, score, sweep=sweep)
    assert reported(name="t")["m", "p_pda"]["mean"] == "40.0000"
    assert {method for method, _ in reported("--together", name="together")} == {
        "source_only",
        "s: m",
        "t: m",
    }
    assert "warning" not in capsys.readouterr().err
    write_run("m", "pda", 0, 0.2)
    write_run("m", "pda", 1, 0.4, settings="other")
    rows = [row for (_, column), row in reported().items() if column == "p_pda"]
    assert [(float(row["mean"]), row["n"]) for row in rows] == [(10, "1"), (20, "1"), (40, "1")]
    warnings = capsys.readouterr().err
    assert "repeats of a method" in warnings
    assert "settings differ" in warnings


def test_plain_runs_are_named_by_preset_and_by_what_sets_them_apart(source_folder, target_images):
    options = {"model.source": source_folder, "trainer.limit_train_batches": 1}
    accuracies = [
        run("fit", target_images, f"runs/{seed}", "comet", seed_everything=seed, **options)
        for seed in (0, 1)
    ]
    run("fit", target_images, "runs/2", "comet", **options, **{"model.lr": 0.5})
    run("fit", target_images, "runs/3", "bn", **options)
    rows = reported(str(source_folder.parent), "--metric=metrics.accuracy", name="runs")
    counts = {method: row["n"] for (method, column), row in rows.items() if column != "Gain"}
    assert counts == {
        "source_only": "2",
        "source_only argmax": "2",
        "comet batch_size=16 lr=0.001": "2",
        "comet lr=0.5 batch_size=16": "1",
        "bn batch_size=16": "1",
    }
    mean = statistics.mean(100 * results["metrics"]["accuracy"] for results in accuracies)
    found = rows["comet batch_size=16 lr=0.001", target_images.name]["mean"]
    assert float(found) == pytest.approx(mean, abs=1e-3)


def test_heat_map_places_and_colours_each_score_against_the_source_model():
    write_run("source_only", "oda", 0, 0.3)
    assert heat_maps(read_runs("runs")) is None
    for (quantity, quality), score in {
        ("0.1", "0.5"): 0.29,
        ("0.1", "1"): 0.31,
        ("1", "0.5"): 0.45,
        ("1", "1"): 0.9,
    }.items():
        grid = {"model.pseudo_labeler.quality": quality, "model.pseudo_labeler.quantity": quantity}
        for seed, noise in enumerate((-0.1, 0.1)):
            write_run("$\\ce$", "oda", seed, score + noise, grid)
    axis = heat_maps(read_runs("runs")).axes[0]
    texts = {text.get_position(): text.get_text() for text in axis.texts}
    assert texts == {(0, 0): "29.0", (1, 0): "31.0", (0, 1): "45.0", (1, 1): "90.0"}
    assert [label.get_text() for label in axis.get_xticklabels()] == ["50", "100"]
    (image,) = axis.images
    colours = [to_hex(rgba) for rgba in image.to_rgba(image.get_array()).reshape(4, 4)]
    assert colours == ["#f4a09a", "#f7fcc9", "#d3edaa", "#27864c"]
    reported()
    assert Path("runs/report/s.png").read_bytes().startswith(b"\x89PNG")


def test_a_name_stays_text_in_every_format():
    write_run("=a|<b>\n50% & \\input{x}", "pda", 0, 0.5)
    assert [method for method, _ in reported()] == ["'=a|<b>\n50% & \\input{x}"]
    assert r"| =a\|\<b\> 50% \& \\input{x} | 50.0 | 1 |" in Path("runs/report/s.md").read_text()
    latex = r"=a$|$$<$b$>$ 50\% \& \textbackslash{}input\{x\} & 50.0 & 1 \\"
    assert latex in Path("runs/report/s.tex").read_text()


@given(st.lists(st.tuples(st.floats(0, 100), st.floats(0, 100)), min_size=2, max_size=5))
def test_the_mean_column_varies_over_seeds_and_not_over_tasks(scores):
    rows = [
        {"method": "m", "seed": seed, "task": task, "score": score}
        for seed, pair in enumerate(scores)
        for task, score in zip("ab", pair, strict=True)
    ]
    runs = pd.DataFrame(rows).assign(**MARKS)
    found = tables.summarize(runs).set_index("column").loc["Mean"]
    means = list(map(statistics.mean, scores))
    expected = [statistics.mean(means), statistics.stdev(means), len(scores)]
    assert found[["mean", "deviation", "n"]].tolist() == pytest.approx(expected, abs=1e-5)
