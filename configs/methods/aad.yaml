# AaD (Yang et al., NeurIPS 2022), with its VisDA settings.
# Add variants/aad_office31 or variants/aad_office_home for those data sets.
model:
  loss:
    neighbours:
      class_path: sfda.losses.NeighbourAttractionLoss
      init_args:
        neighbours: 5
    dispersion:
      class_path: sfda.losses.DispersionLoss
      init_args:
        decay: 5.0
  predictor:
    class_path: sfda.predictors.EntropyPredictor
    init_args:
      threshold: 1.0  # A closed set: nothing is rejected.
  offline: true
  crop: random
  norm: batch
  trainable: all
  optimizer:
    class_path: torch.optim.SGD
    init_args:
      momentum: 0.9
      nesterov: true
      weight_decay: 0.001
  lr: 0.001
  lr_decay: true
data:
  batch_size: 64
trainer:
  max_epochs: 15
