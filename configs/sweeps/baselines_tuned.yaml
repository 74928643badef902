# The online presets on the small suite, each with a search over its learning rate and threshold.
# Settings are chosen on MNIST → MNIST-M, and reported on the other pairs.
tasks: small_suite
choose_on: mnist-mnistm
seeds: [0, 1, 2]
settings:
  data.batch_size: 64
  model.score_source: false  # The first row has it.
variants:
  source_only: {config: source_only}
  auto: {config: auto}
  bn:
    config: bn
    grid: {model.threshold: &thresholds [0.25, 0.5, 0.75]}
  tent:
    config: tent
    grid: &search {model.lr: [1e-4, 1e-3, 1e-2], model.threshold: *thresholds}
  roid: {config: roid, grid: *search}
  comet: {config: comet, grid: *search}
  gmm: {config: gmm, grid: *search}
