# GMM with a contrastive term of our own; the released code's carries no gradient.
model:
  pseudo_labeler:
    class_path: sfda.pseudo_labelers.GMMLabeler
  loss:
    separation:
      class_path: sfda.losses.GMMSeparationLoss
      init_args:
        weight: 0.001
        temperature: 0.1
    contrastive:
      class_path: sfda.losses.GMMContrastiveLoss
      init_args:
        weight: 0.1
        temperature: 0.1
  memories:
    mixture:
      class_path: sfda.memory.GaussianMixture
      init_args:
        dim: 64
        decay: 1.0
        abstain_share: 0.5
        warmup_batches: 30
  predictor:
    class_path: sfda.predictors.GMMPredictor
  norm: batch
  optimizer:
    class_path: torch.optim.SGD
    init_args:
      momentum: 0.9
      nesterov: true
  lr: 0.01
data:
  batch_size: 64
