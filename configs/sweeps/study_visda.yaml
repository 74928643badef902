# Tables I to III of "Analysis of Pseudo-Labeling for Online Source-Free Universal Domain
# Adaptation" (Schlachter, Fuss and Yang), and its two checks with α = 0.
tasks:
  - pairs:
      visda: {source: visda/train, target: visda/validation}
    shifts:
      pda: {config: data/visda_pda}
      oda: {config: data/visda_oda}
      opda: {config: data/visda_opda}
    source:
      model.backbone: resnet50.tv_in1k
      model.lr: 1e-3
      trainer.max_epochs: 10
      model.save_prototypes: true  # Unused, unless the prototypes are told to start from them.
seeds: [0, 1, 2]
source_seed: 0  # The authors release one source model per shift.
variants:
  source_only: {config: source_only}
  contrastive:
    config: simulated_contrastive
    grid: &tables
      model.pseudo_labeler.quality: [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1]
      model.pseudo_labeler.quantity: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1]
  cross_entropy: {config: simulated_ce, grid: *tables}
  contrastive_alpha_0:  # Section IV-E.
    config: simulated_contrastive
    model.pseudo_labeler.alpha: 0
    grid: &check
      model.pseudo_labeler.quality: [0.5]
      model.pseudo_labeler.quantity: [1]
    only: _pda
  cross_entropy_alpha_0:  # Section IV-C, which names no grid point; we take the other check's.
    config: simulated_ce
    model.pseudo_labeler.alpha: 0
    grid: *check
