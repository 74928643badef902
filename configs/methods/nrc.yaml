# NRC (Yang et al., NeurIPS 2021), with its VisDA settings.
# Add variants/nrc_office31 or variants/nrc_office_home for those data sets.
model:
  loss:
    neighbours:
      class_path: sfda.losses.ReciprocalNeighbourLoss
      init_args:
        neighbours: 5
        second_neighbours: 5
        mutual_affinity: 1.0
        affinity: 0.1
    diversity:
      class_path: sfda.losses.DiversityLoss
  predictor:
    class_path: sfda.predictors.EntropyPredictor
    init_args:
      threshold: 1.0  # A closed set: nothing is rejected.
  offline: true
  crop: random
  norm: batch
  trainable: all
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
  max_epochs: 15
