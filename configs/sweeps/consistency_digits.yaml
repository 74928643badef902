# Consistency regularisation on the digits. Report it with --metric holdout.
tasks: tasks/held_out_digits.yaml
seeds: [0, 1, 2]
variants:
  statistics_only: {model.loss.consistency: null, trainer.max_epochs: 1}
  online: {model.offline: false, trainer.max_epochs: 1}
  consistency: {trainer.max_epochs: 15}
  fifth_held_out:  # USPS's own test set is harder than its training set.
    data.holdout_path: null
    data.holdout_fraction: 0.2
    trainer.max_epochs: 15
    only: usps
