# GLC (Qu et al., CVPR 2023), with its Office-31 settings. Office-Home and DomainNet weigh the
# cross-entropy by 1.5; VisDA (20 epochs) and DomainNet (10) use a rate of 0.0001.
model:
  pseudo_labeler:
    class_path: sfda.pseudo_labelers.OneVsAllLabeler
    init_args:
      damping: 0.75
  loss:
    ce:
      class_path: sfda.losses.CrossEntropyLoss
      init_args:
        weight: 0.3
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
        ratios: [0.25, 0.5, 1, 2, 3]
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
