# Every preset that needs no labels, on the small suite. Each published one gets a search over its
# learning rate and threshold on photo → cartoon, and is reported on the other pairs.
# Offline methods get three epochs, to keep it cheap.
tasks: small_suite
choose_on: photo-cartoon
seeds: [0]
source:
  model.save_covariance: true  # For owttt.
settings:
  data.batch_size: 64
  model.score_source: false  # The first row has it.
variants:
  source_only: {config: source_only}
  auto: {config: auto}
  auto_unguided: {config: auto, model.guide: null}
  bn:
    config: bn
    grid: {model.threshold: &thresholds [0.25, 0.5, 0.75]}
  lame: {config: lame, grid: {model.threshold: *thresholds}}
  tent:
    config: tent
    grid: &search {model.lr: &rates [1e-4, 1e-3, 1e-2], model.threshold: *thresholds}
  roid: {config: roid, grid: *search}
  rotta: {config: rotta, grid: *search}
  deyo: {config: deyo, grid: *search}
  adacontrast: {config: adacontrast, grid: *search}
  comet: {config: comet, grid: *search}
  # These four set their own thresholds from the stream.
  owttt: {config: owttt, grid: {model.lr: *rates}}
  gmm: {config: gmm, grid: {model.lr: *rates}}
  gmm_contrastive: {config: gmm_contrastive, grid: {model.lr: *rates}}
  gmm_comet: {config: gmm_comet, grid: {model.lr: *rates}}
  distil: {config: distil, trainer.max_epochs: 3}
  shot: &offline {config: shot, trainer.max_epochs: 3, grid: *search}
  nrc: {<<: *offline, config: nrc}
  aad: {<<: *offline, config: aad}
  consistency: {<<: *offline, config: consistency}
  colearn: {<<: *offline, config: colearn}
  glc: &universal
    <<: *offline
    config: glc
    model.memories.class_count.init_args.max_samples: 1000
  lead: {<<: *universal, config: lead}
