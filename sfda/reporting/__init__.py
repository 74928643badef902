"""The record of a run: its folder, its scores, its pages and its W&B tables."""
