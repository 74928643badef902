# GMM-COMET (Schlachter and Yang), for continual streams, with its CIFAR-100-C settings.
# CIFAR-10-C weighs the teacher and source terms by 2 and 5. DomainNet uses a momentum and a decay
# of 0.999, and an abstain_share of 0.65.
model:
  pseudo_labeler:
    class_path: sfda.pseudo_labelers.GMMLabeler
  loss:
    entropy:
      class_path: sfda.losses.EntropySeparationLoss
    teacher:
      class_path: sfda.losses.FeatureMatchingLoss
      init_args:
        network: teacher
    source:
      class_path: sfda.losses.FeatureMatchingLoss
      init_args:
        weight: 2.0
        network: source
  memories:
    teacher:
      class_path: sfda.memory.MeanTeacher
      init_args:
        momentum: 0.99
    mixture:
      class_path: sfda.memory.GaussianMixture
      init_args:
        decay: 0.99
        abstain_share: 0.5
        warmup_batches: 50
        fed_by: teacher
  predictor:
    class_path: sfda.predictors.GMMPredictor
    init_args:
      with_teacher: true
  norm: frozen
  optimizer:
    class_path: torch.optim.SGD
    init_args:
      momentum: 0.9
      nesterov: true
  lr: 0.001
data:
  batch_size: 64
