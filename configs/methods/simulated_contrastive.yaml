# An oracle: the pseudo-labeling study's simulated labels, with COMET's loss.
model:
  pseudo_labeler:
    class_path: sfda.pseudo_labelers.SimulatedLabeler
    init_args:
      quality: 1.0
      quantity: 1.0
      alpha: 1.0
  loss:
    contrastive:
      class_path: sfda.losses.ContrastiveLoss
      init_args:
        temperature: 0.1
        projection_dim: 128
    entropy:
      class_path: sfda.losses.EntropySeparationLoss
      init_args:
        weight: 0.01
  memories:
    prototypes:
      class_path: sfda.memory.MovingAveragePrototypes
      init_args:
        rate: 0.001
        from_source: false  # As in the paper. The released code starts at the source prototypes.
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
