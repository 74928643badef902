# Perfect pseudo-labels with the contrastive loss, from the paper's and from the code's prototypes.
tasks: tasks/digits.yaml
only: mnistm_pda
seeds: [0, 1, 2]
source: {model.save_prototypes: true}
settings: {model.lr: 3e-3, model.backbone_lr_scale: 1}
variants:
  from the target: {config: simulated_contrastive}
  from the source: {config: simulated_contrastive, model.memories.prototypes.from_source: true}
