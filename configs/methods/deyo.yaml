# DeYO (Lee et al., ICLR 2024), with the settings for ResNet-50 on ImageNet-C.
model:
  weightings:
    shape:
      class_path: sfda.losses.ShapeRelianceWeighting
      init_args:
        max_entropy: 0.5
        min_drop: 0.2
        margin: 0.4
  loss:
    entropy:
      class_path: sfda.losses.EntropyLoss
  predictor:
    class_path: sfda.predictors.EntropyPredictor
    init_args:
      threshold: 1.0  # It knows no unknown class. Under category shift, try --model.threshold 0.5.
  norm: batch
  trainable: early_norm
  optimizer:
    class_path: torch.optim.SGD
    init_args:
      momentum: 0.9
      nesterov: true
  lr: 0.00025
  backbone_lr_scale: 1.0
data:
  batch_size: 64
