# LEAD (Qu et al., CVPR 2024), with its Office-31 settings. The cross-entropy's weight is 2 for
# Office-Home and DomainNet, and 1 for VisDA. VisDA (30 epochs) and DomainNet (10) use a rate of 1e-4.
model:
  pseudo_labeler:
    class_path: sfda.pseudo_labelers.DecompositionLabeler
    init_args:
      alpha: 0.0001
  loss:
    ce:
      class_path: sfda.losses.CrossEntropyLoss
      init_args:
        weight: 0.3
    subspace:
      class_path: sfda.losses.SubspaceLoss
    neighbours:
      class_path: sfda.losses.NeighbourCrossEntropyLoss
      init_args:
        neighbours: 4
  memories:
    bank:
      class_path: sfda.memory.FeatureBank
      init_args:
        written: after
        refill: true
    class_count:
      class_path: sfda.memory.ClassCount
      init_args:
        ratios: [0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3]
        every: 10
  predictor:
    class_path: sfda.predictors.EntropyPredictor
    init_args:
      threshold: 0.55  # For closed and partial sets, the authors reject nothing: --model.threshold 1.
  offline: true
  crop: random
  norm: batch
  trainable: features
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
  max_epochs: 50
