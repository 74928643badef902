# What the consistency paper leaves open, changed one at a time.
tasks: tasks/held_out_digits.yaml
settings:  # The `faster` settings of consistency_digits.
  model.pseudo_labeler.temperature: 0.5
  model.backbone_lr_scale: 10
  model.loss.consistency.init_args.view.init_args.magnitude: 5
  trainer.max_epochs: 5
variants:
  chosen: {}
  frozen_statistics: {model.norm: frozen}
  classifier_trains: {model.trainable: all}
  no_nesterov: {model.optimizer.init_args.nesterov: false}
  unit_features: {model.memories.class_bank.init_args.unit_features: true}
  written_after: {model.memories.class_bank.init_args.written: after}
  euclidean: {model.weightings.prototype.init_args.distance: euclidean}
  no_invert: {model.loss.consistency.init_args.view.init_args.invert: false}
  black_edges: {model.loss.consistency.init_args.view.init_args.padding: zeros}
  magnitude: {grid: {model.loss.consistency.init_args.view.init_args.magnitude: [2, 9]}}
  backbone: {grid: {model.backbone_lr_scale: [0.1, 1]}}
