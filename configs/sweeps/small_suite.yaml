# Six pairs of domains under three category shifts.
# Another sweep takes them with `tasks: small_suite`.
tasks: [tasks/office31.yaml, tasks/pacs.yaml, tasks/digits.yaml]
seeds: [0, 1, 2]
settings:
  model.score_source: false  # The first row has it.
variants:
  source_only: {config: source_only}
  comet:
    config: comet
    grid: {model.lr: [1e-3, 1e-4]}
  gmm:
    config: gmm
    grid: {model.lr: [1e-2, 1e-3]}
  simulated_ce: {config: simulated_ce}
  auto: {config: auto}
