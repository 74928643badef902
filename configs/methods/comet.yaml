# COMET-F (Schlachter and Yang, IJCNN 2024), with its VisDA settings.
# DomainNet uses a rate of 0.0001 and an entropy weight of 0.1.
model:
  pseudo_labeler:
    class_path: sfda.pseudo_labelers.MeanTeacherLabeler
    init_args:
      known_below: 0.25
      unknown_above: 0.75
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
    teacher:
      class_path: sfda.memory.MeanTeacher
      init_args:
        momentum: 0.999
    prototypes:
      class_path: sfda.memory.RunningMeanPrototypes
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
  batch_size: 128
