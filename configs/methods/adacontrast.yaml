# Online AdaContrast (Chen et al., CVPR 2022), with test-time-adaptation's DomainNet-126 settings.
# On ImageNet-C, that code uses batch 64, a rate of 0.0002 throughout, and no crops (min_area: 1).
model:
  pseudo_labeler:
    class_path: sfda.pseudo_labelers.NeighbourLabeler
    init_args:
      neighbours: 10
      warm_up: 1024
  loss:
    ce:
      class_path: sfda.losses.AugmentedLoss
      init_args:
        loss:
          class_path: sfda.losses.CrossEntropyLoss
        view: &strong
          class_path: sfda.data.CropAndJitter
          init_args:
            min_area: 0.2
    diversity:
      class_path: sfda.losses.AugmentedLoss
      init_args:
        loss:
          class_path: sfda.losses.DiversityLoss
        view: *strong
    contrastive:
      class_path: sfda.losses.MomentumContrastLoss
      init_args:
        temperature: 0.07
        view: *strong
  memories:
    teacher:
      class_path: sfda.memory.MeanTeacher
      init_args:
        momentum: 0.999
    teacher_bank:
      class_path: sfda.memory.TeacherBank
      init_args:
        capacity: 16384
    key_queue:
      class_path: sfda.memory.KeyQueue
      init_args:
        capacity: 16384
        view: *strong
  predictor:
    class_path: sfda.predictors.EntropyPredictor
    init_args:
      threshold: 1.0  # It knows no unknown class. Under category shift, try --model.threshold 0.5.
  norm: batch
  trainable: all
  optimizer:
    class_path: torch.optim.SGD
    init_args:
      momentum: 0.9
      nesterov: true
      weight_decay: 0.0001
  lr: 0.002
  backbone_lr_scale: 0.1
data:
  batch_size: 128
