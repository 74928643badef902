import csv
import json
import statistics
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
from sfda.experiments.results import read_runs


def write_cell(variant, shift, seed, score, grid=None, sweep="s", settings="", **results):
    """A finished cell. Its accuracy counts for pda, and its H-score for the other shifts."""
    metrics = {"accuracy": score} if shift == "pda" else {"accuracy": 0.0, "h_score": score}
    place = len(list(Path("runs").glob("*")))
    cell = {"sweep": sweep, "place": place, "pair": "p", "shift": shift, "variant": variant}
    cell |= {"grid": grid or {}, "seed": seed, "settings": settings}
    content = {"format": 1, "metrics": metrics, "oracle": False, "uses_source": False, "cell": cell}
    (folder := Path(f"runs/{place}")).mkdir(parents=True)
    (folder / "config.yaml").touch()
    (folder / "results.json").write_text(json.dumps(content | results))


def reported(*args, name="s"):
    report.main("report", ["runs", *args])
    with Path(f"runs/report/{name}.csv").open(newline="") as file:
        return {(row["method"], row["column"]): row for row in csv.DictReader(file)}


def test_tables_hold_a_worked_case(capsys):
    for seed, (pda, oda) in enumerate([(0.5, 0.3), (0.7, 0.5), (0.9, None)]):
        for shift, score, source in [("pda", pda, 0.2), ("oda", oda, 0.1 * seed)]:
            write_cell("source_only", shift, seed, source)
            if score:
                write_cell("ce", shift, seed, score, {"model.lr": "1e-3"}, oracle=True)
    rows = reported()
    assert capsys.readouterr().out.splitlines()[2:8] == [
        "| Method | p_pda | p_oda | Mean | Gain | n |",
        "| --- | --: | --: | --: | --: | --: |",
        "| source_only | 20.0 ± 0.0 | 10.0 ± 10.0 | 15.0 ± 5.0 |  | 3 |",
        "| ce lr=1e-3 † | 70.0 ± 20.0 | 40.0 ± 14.1 (n=2) | 50.0 ± 14.1 (n=2) "
        "| 37.5 ± 10.6 (n=2) | 3 |",
        "",
        "† reads true target labels.",
    ]
    gain = rows["ce lr=1e-3", "Gain"]
    assert float(gain["deviation"]) == pytest.approx(statistics.stdev([30, 45]), abs=1e-4)
    assert (gain["n"], gain["oracle"]) == ("2", "True")
    latex = Path("runs/report/s.tex").read_text()
    assert r"source\_only & 20.0 $\pm$ 0.0 & 10.0 $\pm$ 10.0 & 15.0 $\pm$ 5.0 &  & 3 \\" in latex
    assert r"ce lr=1e-3 $\dagger$ &" in latex
    assert float(reported("--by", "pair")["ce lr=1e-3", "p"]["mean"]) == 50


def test_the_source_row_comes_from_the_runs_own_scores_and_follows_the_metric():
    scores = {"source_metrics": {"accuracy": 0.25}, "source_holdout": {"accuracy": 0.125}}
    write_cell("m", "pda", 0, 0.5, holdout={"accuracy": 0.75}, share_unknown=0.1, **scores)
    for metric, expected in {
        "metrics": [25, 50, 25],
        "holdout.accuracy": [12.5, 75, 62.5],
        "share_unknown": [10],
    }.items():
        assert [float(row["mean"]) for row in reported("--metric", metric).values()] == expected
    with pytest.raises(InputError, match="no finished run with 'nothing'"):
        reported("--metric", "nothing")


def test_sweeps_stay_apart_unless_asked_and_doubtful_averages_are_named(capsys):
    for sweep, score in [("s", 0.2), ("t", 0.4)]:
        write_cell("source_only", "pda", 0, 0.1, sweep=sweep)
        write_cell("m", "pda", 0, score, sweep=sweep)
    assert reported(name="t")["m", "p_pda"]["mean"] == "40.0000"
    assert {method for method, _ in reported("--together", name="together")} == {
        "source_only",
        "s: m",
        "t: m",
    }
    assert "warning" not in capsys.readouterr().err
    write_cell("m", "pda", 0, 0.2)
    write_cell("m", "pda", 1, 0.2, settings="other")
    assert reported()["m", "p_pda"]["n"] == "2"
    warnings = capsys.readouterr().err
    assert "repeat a method" in warnings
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
        "comet batch_size=16 lr=0.001": "2",
        "comet lr=0.5 batch_size=16": "1",
        "bn batch_size=16": "1",
    }
    mean = statistics.mean(100 * results["metrics"]["accuracy"] for results in accuracies)
    found = rows["comet batch_size=16 lr=0.001", target_images.name]["mean"]
    assert float(found) == pytest.approx(mean, abs=1e-3)


def test_heat_map_places_and_colours_each_score_against_the_source_model():
    write_cell("source_only", "oda", 0, 0.3)
    assert heat_maps(read_runs("runs")) is None
    for (quantity, quality), score in {
        ("0.1", "0.5"): 0.29,
        ("0.1", "1"): 0.31,
        ("1", "0.5"): 0.45,
        ("1", "1"): 0.9,
    }.items():
        grid = {"model.pseudo_labeler.quality": quality, "model.pseudo_labeler.quantity": quantity}
        for seed, noise in enumerate((-0.1, 0.1)):
            write_cell("$\\ce$", "oda", seed, score + noise, grid)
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
    write_cell("=a|<b>\n50% & \\input{x}", "pda", 0, 0.5)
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
    runs = pd.DataFrame(rows).assign(oracle=False, uses_source=False)
    found = tables.summarize(runs).set_index("column").loc["Mean"]
    means = list(map(statistics.mean, scores))
    expected = [statistics.mean(means), statistics.stdev(means), len(scores)]
    assert found[["mean", "deviation", "n"]].tolist() == pytest.approx(expected, abs=1e-5)
