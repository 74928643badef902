"""Whole experiments: the demo, sweeps, and their tables and figures."""
