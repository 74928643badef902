# Co-learn (Zhang, Shen and Foo, ICCV 2023), with its Office settings. VisDA uses a min_confidence of 0.1.
# It reads the guide that --model.guide names. Without one, it reads the frozen source model.
model:
  pseudo_labeler:
    class_path: sfda.pseudo_labelers.CoLearnLabeler
    init_args:
      min_confidence: 0.5
      temperature: 0.01
  weightings:
    decay:  # Under plain SGD, a tenth of the rate after 10 of 15 epochs.
      class_path: sfda.losses.StepDecayWeighting
      init_args:
        after: 0.66667
        factor: 0.1
  loss:
    ce:
      class_path: sfda.losses.AugmentedLoss
      init_args:
        loss:
          class_path: sfda.losses.CrossEntropyLoss
        view:
          class_path: sfda.data.RandAugment
          init_args:
            num_ops: 2
            magnitude: 9
            padding: zeros
            invert: false
  predictor:
    class_path: sfda.predictors.EntropyPredictor
    init_args:
      threshold: 1.0  # A closed set: nothing is rejected.
  offline: true
  crop: random
  norm: batch
  trainable: backbone
  optimizer:
    class_path: torch.optim.SGD
    init_args:
      momentum: 0.0
  lr: 0.01
  backbone_lr_scale: 1.0
data:
  batch_size: 50
trainer:
  max_epochs: 15
