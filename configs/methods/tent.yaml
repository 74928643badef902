# Tent (Wang et al., ICLR 2021), with the settings for ResNet-50 on ImageNet-C.
model:
  loss:
    entropy:
      class_path: sfda.losses.EntropyLoss
  predictor:
    class_path: sfda.predictors.EntropyPredictor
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
