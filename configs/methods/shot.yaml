# SHOT (Liang, Hu and Feng, ICML 2020), for a closed set. VisDA uses a rate of 0.001.
# Add variants/shot_partial or variants/shot_open for the other shifts.
model:
  pseudo_labeler:
    class_path: sfda.pseudo_labelers.CentroidLabeler
  loss:
    entropy:
      class_path: sfda.losses.EntropyLoss
    diversity:
      class_path: sfda.losses.DiversityLoss
    ce:
      class_path: sfda.losses.CrossEntropyLoss
      init_args:
        weight: 0.3
  predictor:
    class_path: sfda.predictors.EntropyPredictor
    init_args:
      threshold: 1.0  # A closed set: nothing is rejected.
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
  lr: 0.01
  lr_decay: true
data:
  batch_size: 64
trainer:
  max_epochs: 15
