"""Model selection: choosing each variant's settings on tuning tasks, to report on the others."""

import pandas as pd

from sfda._utils.errors import InputError
from sfda.experiments.sweep_file import found_in


def select(
    runs: pd.DataFrame, headlines: pd.DataFrame | None = None, choose_on: str | None = None
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Keep the runs of each variant's best settings on the other tasks, and give each sweep's rule.

    A sweep without tuning tasks is kept whole.

    Args:
        runs: From ``read_runs``.
        headlines: The same runs with the scores to choose by, if not those of ``runs``.
        choose_on: A regular expression for the tuning tasks, instead of the sweep file's.
    """
    kept, rules = [], {}
    headlines = runs if headlines is None else headlines
    for name, own in runs.groupby("sweep", sort=False):
        patterns = set(own.choose_on) - {""} if choose_on is None else {choose_on}
        if len(patterns) > 1:
            raise InputError(f"The runs of {name} name different tuning tasks. Give --choose_on.")
        if pattern := "".join(patterns):
            tuning = headlines[(headlines.sweep == name) & is_tuning(headlines, pattern)]
            if tuning.empty:
                raise InputError(
                    f"{name} has no finished run on a tuning task ({pattern}). "
                    "--choose_on '' reports without a choice."
                )
            best = best_settings(tuning)
            chosen = ~own.variant.isin(best.index) | own.method.isin(best.method)
            own, rules[str(name)] = own[chosen & ~is_tuning(own, pattern)], _rule(tuning, best)
        kept.append(own)
    return pd.concat(kept), rules


def is_tuning(runs: pd.DataFrame, pattern: str) -> pd.Series:
    """Which runs are on a task whose name contains the regular expression."""
    return runs.task.map(lambda task: found_in(task, [pattern]))


def best_settings(tuning: pd.DataFrame) -> pd.DataFrame:
    """For each variant with a grid: the ``method`` and ``grid`` that score best, of ``tried``.

    The score is the mean over tasks and seeds. Only those on which all of a variant's grid points
    ran count, so that a missing run cannot favour one. A tie goes to the first point.

    Args:
        tuning: The runs on the tuning tasks, from ``read_runs``.
    """
    best = {}
    for variant, own in tuning.groupby("variant", sort=False):
        scores = own.pivot_table("score", ["task", "seed"], "method", sort=False).dropna()
        if len(scores) and len(scores.columns) > 1:
            method = scores.mean().idxmax()
            best[variant] = [method, own.grid[own.method == method].iloc[0], len(scores.columns)]
    return pd.DataFrame.from_dict(best, orient="index", columns=["method", "grid", "tried"])


def _rule(tuning: pd.DataFrame, best: pd.DataFrame) -> str:
    """The sentence that stands under a table."""
    tasks = ", ".join(tuning.task.unique())
    searched = "; ".join(f"{row.method} (best of {row.tried})" for row in best.itertuples())
    return (
        "Settings were chosen by their mean H-score or accuracy on other tasks, with those tasks' "
        f"labels: {tasks}. Searched: {searched or 'nothing'}. Other rows had no search."
    )
