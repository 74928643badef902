# OWTTT (Li, Xu, Su and Jia, ICCV 2023), with its ImageNet-C settings. It reads source statistics:
# train the model with --model.save_covariance true.
# CIFAR-10-C uses batch 256, a rate of 0.01, and weights of 0.05 (alignment) and 0.2 (clustering).
model:
  pseudo_labeler:
    class_path: sfda.pseudo_labelers.PrototypeSplitLabeler
  loss:
    alignment:
      class_path: sfda.losses.GaussianAlignmentLoss
      init_args:
        weight: 0.005
        window: 1280
        norm_rate: 0.1
    clustering:
      class_path: sfda.losses.PrototypeClusteringLoss
      init_args:
        weight: 0.05
        temperature: 0.1
  memories:
    prototype_split:
      class_path: sfda.memory.PrototypeSplit
      init_args:
        window: 512
    unknown_prototypes:
      class_path: sfda.memory.UnknownPrototypes
      init_args:
        capacity: 100
  predictor:
    class_path: sfda.predictors.PrototypeSplitPredictor  # On a closed set, add --model.threshold 1.
  norm: frozen  # The alignment's pass over the accepted images moves the statistics.
  trainable: features
  optimizer:
    class_path: torch.optim.SGD
    init_args:
      momentum: 0.9
  lr: 0.001
  backbone_lr_scale: 1.0
data:
  batch_size: 128
