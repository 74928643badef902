# ROID (Marsden, Döbler and Yang, WACV 2024), with its ImageNet-C settings.
model:
  weightings:
    certainty_diversity:
      class_path: sfda.losses.CertaintyDiversityWeighting
      init_args:
        sharpness: 3.0
        momentum: 0.9
  loss:
    likelihood_ratio:
      class_path: sfda.losses.SoftLikelihoodRatioLoss
      init_args:
        clip: 0.99
    consistency:
      class_path: sfda.losses.SymmetricConsistencyLoss
  memories:
    source_pull:
      class_path: sfda.memory.SourcePull
      init_args:
        rate: 0.01
  predictor:
    class_path: sfda.predictors.PriorCorrectedPredictor
    init_args:
      threshold: 1.0  # It knows no unknown class. Under category shift, try --model.threshold 0.5.
  norm: batch
  trainable: norm
  optimizer:
    class_path: torch.optim.SGD
    init_args:
      momentum: 0.9
      nesterov: true
  lr: 0.00025
  backbone_lr_scale: 1.0
data:
  batch_size: 64
