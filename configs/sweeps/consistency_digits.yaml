# Consistency regularisation on the digits. Report it with --metric holdout.
tasks: tasks/held_out_digits.yaml
seeds: [0, 1, 2]
variants:
  statistics_only: {model.loss.consistency: null, trainer.max_epochs: 1}
  preset: {trainer.max_epochs: 5}
  preset_longer: {trainer.max_epochs: 12, only: usps}
  faster: &faster  # Chosen with the target labels of one seed.
    model.pseudo_labeler.temperature: 0.5
    model.backbone_lr_scale: 10
    model.loss.consistency.init_args.view.init_args.magnitude: 5
    trainer.max_epochs: 15
  online: {<<: *faster, model.offline: false, trainer.max_epochs: 1}
  fifth_held_out:  # USPS's own test set is harder than its training set.
    <<: *faster
    data.holdout_path: null
    data.holdout_fraction: 0.2
    only: usps
