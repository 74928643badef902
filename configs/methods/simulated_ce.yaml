# An oracle: the pseudo-labeling study's simulated labels, with the cross-entropy.
model:
  pseudo_labeler:
    class_path: sfda.pseudo_labelers.SimulatedLabeler
    init_args:
      quality: 1.0
      quantity: 1.0
      alpha: 1.0
  loss:
    cross_entropy:
      class_path: sfda.losses.CrossEntropyLoss
  predictor:
    class_path: sfda.predictors.EntropyPredictor
    init_args:
      threshold: 0.5
  norm: frozen
  optimizer:
    class_path: torch.optim.SGD
    init_args:
      momentum: 0.9
      nesterov: true
  lr: 0.001
data:
  batch_size: 64
