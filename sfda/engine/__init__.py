"""The machinery under ``Adapter``: wiring, network passes and the optimiser."""
