# Two digit domains in one stream, in four ways. A closed set, so nobody rejects.
tasks:
  - pairs:
      mnist-stream: {source: digits/mnist, target: digits}
    source: {model.backbone: small_cnn, trainer.max_epochs: 5}
settings:
  data.domains: [mnistm_heldout, usps_heldout]
  model.threshold: 1
  model.score_source: false  # The first row has it.
variants:
  source_only: {config: source_only}
  carry_on: {grid: &methods {config: [bn, tent, roid, gmm_comet]}}
  reset: {grid: *methods, model.at_new_domain: reset}
  mixed: {grid: *methods, data.mix_domains: true}
  sorted: {grid: *methods, data.sort_by_class: true}
