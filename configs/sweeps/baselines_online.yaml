# Every online preset, untuned. Under category shift, all that reject by entropy do so above 0.5.
tasks: tasks/baselines.yaml
seeds: [0, 1, 2]
settings:
  data.batch_size: 64
  trainer.max_epochs: 1
  model.score_source: false  # The first row has it.
variants:
  source_only: {config: source_only}
  auto: {config: auto}
  bn: {config: bn, model.predictor.threshold: 0.5}
  tent: {config: tent, model.predictor.threshold: 0.5}
  roid: {config: roid, model.predictor.threshold: 0.5}
  comet: {config: comet}
  gmm: {config: gmm}
  gmm_contrastive: {config: gmm_contrastive}
  gmm_comet: {config: gmm_comet}
  simulated_ce: {config: simulated_ce}
  simulated_contrastive: {config: simulated_contrastive}
