# The pseudo-labeling study on MNIST → MNIST-M.
tasks: tasks/digits.yaml
only: mnistm
seeds: [0, 1, 2]
settings:
  # The streams are a sixth of VisDA's, and the backbone is not pretrained. Chosen with target
  # labels, so that the oracle nearly levels off in the stream; see study_digits_rates.yaml.
  model.lr: 3e-3
  model.backbone_lr_scale: 1
variants:
  source_only: {config: source_only}
  contrastive:
    config: simulated_contrastive
    grid: &tables
      model.pseudo_labeler.quality: [0.1, 0.3, 0.5, 0.7, 0.9, 1]
      model.pseudo_labeler.quantity: [0.1, 0.4, 1]
  cross_entropy: {config: simulated_ce, grid: *tables}
  contrastive_alpha_0:
    config: simulated_contrastive
    model.pseudo_labeler.alpha: 0
    grid: &check
      model.pseudo_labeler.quality: [0.5]
      model.pseudo_labeler.quantity: [1]
  cross_entropy_alpha_0: {config: simulated_ce, model.pseudo_labeler.alpha: 0, grid: *check}
