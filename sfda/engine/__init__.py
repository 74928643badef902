"""How the step is run: set-up, the runner, the objective and the optimiser."""
