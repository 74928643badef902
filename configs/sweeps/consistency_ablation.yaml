# Table 5 of the consistency paper and its foils, on MNIST → USPS.
tasks: tasks/held_out_digits.yaml
only: usps
seeds: [0, 1, 2]
settings:  # The `faster` settings of consistency_digits.
  model.pseudo_labeler.temperature: 0.5
  model.backbone_lr_scale: 10
  model.loss.consistency.init_args.view.init_args.magnitude: 5
  trainer.max_epochs: 5
variants:
  cr:
    <<: &threshold
      model.pseudo_labeler: ThresholdLabeler
      model.pseudo_labeler.temperature: 0.5
    model.weightings: {class_wise: null, prototype: null}
  cr_ss: {model.weightings: {class_wise: null, prototype: null}}
  cr_ss_pc: {model.weightings.class_wise: null}
  cr_ss_cw: {model.weightings.prototype: null}
  full: {}
  no_strong_view: {model.loss.consistency.init_args.strong: false}
  hard_labels: {model.pseudo_labeler.temperature: 0}
  bernoulli: {model.pseudo_labeler.draw: true}
  threshold:
    <<: *threshold
    grid: {model.pseudo_labeler.min_confidence: [0.6, 0.9]}
  diversity:
    model.weightings.class_wise: null
    model.loss.diversity: DiversityLoss
    grid: {model.loss.diversity.init_args.weight: [0.1, 1]}
