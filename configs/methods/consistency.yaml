# Consistency regularisation (Tang et al., 2023), with its Office-Home and DomainNet settings.
# VisDA uses a temperature of 0.5 and 30 epochs. "Ours" marks what the paper leaves open.
model:
  pseudo_labeler:
    class_path: sfda.pseudo_labelers.SamplingLabeler
    init_args:
      temperature: 0.1
      draw: false
  weightings:
    class_wise:
      class_path: sfda.losses.ClassWiseWeighting
    prototype:
      class_path: sfda.losses.PrototypeWeighting
      init_args:
        distance: cosine  # Ours.
  loss:
    consistency:
      class_path: sfda.losses.ConsistencyLoss
      init_args:
        view:
          class_path: sfda.data.RandAugment
          init_args:  # Ours.
            num_ops: 2
            magnitude: 9
            padding: border
            invert: true
  memories:
    class_bank:
      class_path: sfda.memory.ClassBank
      init_args:
        min_confidence: 0.8
        written: before  # Ours.
        unit_features: false  # Ours.
  predictor:
    class_path: sfda.predictors.EntropyPredictor
    init_args:
      threshold: 1.0  # A closed set: nothing is unknown.
  crop: random  # Ours.
  norm: batch  # Ours.
  trainable: features  # Ours.
  optimizer:
    class_path: torch.optim.SGD
    init_args:
      momentum: 0.9
      nesterov: true  # Ours.
      weight_decay: 0.001
  lr: 0.0004
  backbone_lr_scale: 1.0  # Ours.
  lr_decay: true
  offline: true
data:
  batch_size: 64
trainer:
  max_epochs: 60
