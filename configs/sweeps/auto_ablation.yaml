# `auto` with one part changed at a time, on the small suite's pairs that it was tuned on.
tasks: small_suite
only: webcam-amazon|photo-cartoon|mnist-mnistm
seeds: [0, 1, 2]
settings:
  model.score_source: false  # The first row has it.
variants:
  source_only: {config: source_only}
  auto: {config: auto}
  no guide: {config: auto, model.guide: null}
  one view: {config: auto, model.memories.reservoir.init_args.target_statistics: false}
  threshold:
    config: auto
    grid: {model.threshold: [0.4, 0.6]}
  anchoring:
    config: auto
    grid: {model.memories.evidence.init_args.anchoring: [0.01, 0.2]}
  small reservoir: {config: auto, model.memories.reservoir.init_args.capacity: 256}
