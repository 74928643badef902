# Perfect pseudo-labels on MNIST → MNIST-M, on either side of the rate of study_digits.yaml.
tasks: tasks/digits.yaml
only: mnistm
seeds: [0, 1, 2]
settings:
  model.backbone_lr_scale: 1
grid:
  model.lr: [1e-3, 1e-2]
variants:
  contrastive: {config: simulated_contrastive}
  cross_entropy: {config: simulated_ce}
