"""``report.html``: one run on one self-contained page, with no script and no link to elsewhere."""

from sfda.callbacks.report.features import FeatureSample
from sfda.callbacks.report.page import write_report

__all__ = ["FeatureSample", "write_report"]
