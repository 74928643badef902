# Real labelers × losses on the digits. All else is held equal: batch statistics, the entropy
# predictor, and the rate of study_digits.yaml.
tasks: tasks/digits.yaml
seeds: [0, 1, 2]
settings:
  config: source_only
  model.norm: batch
  model.lr: 3e-3
  model.backbone_lr_scale: 1
  model.score_source: false
  model.memories:
    # At 0.999, the teacher would hardly move within these streams of 70 to 190 batches.
    teacher: {class_path: MeanTeacher, init_args: {momentum: 0.99}}
variants:
  source_only: {model.norm: frozen}
  no loss:
    grid: &labelers
      model.pseudo_labeler: [MeanTeacherLabeler, GMMLabeler, PropagatedLabeler]
  cross-entropy:
    model.loss: {cross_entropy: CrossEntropyLoss}
    grid: *labelers
  perfect labels:
    model.loss: {cross_entropy: CrossEntropyLoss}
    model.pseudo_labeler: SimulatedLabeler
  COMET loss:
    model.loss:
      contrastive: ContrastiveLoss
      entropy: {class_path: EntropySeparationLoss, init_args: {weight: 0.01}}
    grid: *labelers
  GMM separation:
    model.loss: {separation: GMMSeparationLoss}
    grid: *labelers
  GMM contrastive:
    model.loss:
      separation: GMMSeparationLoss
      contrastive: {class_path: GMMContrastiveLoss, init_args: {weight: 0.1}}
    grid: *labelers
