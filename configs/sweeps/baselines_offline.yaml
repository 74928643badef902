# Every offline preset, untuned. Under category shift, all that reject by entropy do so above 0.5.
tasks: tasks/baselines.yaml
seeds: [0, 1]
settings:
  data.batch_size: 64
variants:
  source_only: {config: source_only, trainer.max_epochs: 1}
  shot: {config: shot, model.predictor.threshold: 0.5}
  shot_open: {config: [shot, variants/shot_open], only: _opda}
  nrc: {config: nrc, model.predictor.threshold: 0.5}
  aad: {config: aad, model.predictor.threshold: 0.5}
  consistency: {config: consistency, model.predictor.threshold: 0.5}
  glc: &universal
    config: glc
    model.predictor.threshold: 0.5
    model.memories.class_count.init_args.max_samples: 1000  # Quicker, and ample for ten digits.
  lead: {<<: *universal, config: lead}
