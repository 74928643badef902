# `auto` with one part changed at a time, on the three pairs that its settings were chosen on.
tasks: small_suite
only: webcam-amazon|photo-cartoon|mnist-mnistm
seeds: [0, 1, 2]
settings:
  model.score_source: false  # The first row has it.
variants:
  source_only: {config: source_only}
  gmm: {config: gmm}
  auto: {config: auto}
  norm:
    config: auto
    grid: {model.norm: [frozen, batch]}
  no graph: {config: auto, model.predictor: EntropyPredictor}
  threshold:
    config: auto
    grid: {model.threshold: [0.32, 0.44]}
  anchoring:
    config: auto
    grid: {model.memories.evidence.init_args.anchoring: [0.01, 0.2]}
  small reservoir: {config: auto, model.memories.reservoir.init_args.capacity: 256}
