# Consistency regularisation on PACS, with a fifth of the cartoons held out.
tasks:
  - pairs:
      photo-cartoon: {source: pacs/photo, target: pacs/cartoon}
    source:
      model.backbone: resnet18.tv_in1k
      model.image_size: 128
      data.batch_size: 32
      trainer.max_steps: 100
    settings: {config: consistency, data.holdout_fraction: 0.2}
seeds: [0, 1, 2]
variants:
  statistics_only: {model.loss.consistency: null, trainer.max_epochs: 1}
  consistency:
    trainer.max_epochs: 30
    grid:
      model.backbone_lr_scale: [0.1, 1]
      model.pseudo_labeler.temperature: [0.1, 0.5]
    only: (scale=1/temperature=0.1|seed0)  # Further seeds for the preset's values alone.
