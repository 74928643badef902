"""``report.html``: one run on one self-contained page, with no script and no link to elsewhere."""

from sfda.reporting.report.features import FeatureSample
from sfda.reporting.report.page import write_report

__all__ = ["FeatureSample", "write_report"]
