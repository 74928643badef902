# RoTTA (Yuan et al., CVPR 2023). Its saved state and checkpoints hold 64 target images.
model:
  loss:
    replay:
      class_path: sfda.losses.ReplayLoss
      init_args:
        norm_rate: 0.05
  memories:
    teacher:
      class_path: sfda.memory.PeriodicTeacher
      init_args:
        momentum: 0.999
        period: 64
    images:
      class_path: sfda.memory.ImageBank
      init_args:
        capacity: 64
  predictor:
    class_path: sfda.predictors.TeacherPredictor
    init_args:
      threshold: 1.0  # It knows no unknown class. Under category shift, try --model.threshold 0.5.
  norm: frozen  # The stream itself moves no statistics; the replayed images do.
  trainable: norm
  optimizer:
    class_path: torch.optim.Adam
  lr: 0.001
  backbone_lr_scale: 1.0
data:
  batch_size: 64
