# The weight of gmm_contrastive's own term, chosen with the labels of MNIST → MNIST-M.
tasks: tasks/digits.yaml
only: mnistm
seeds: [0, 1, 2]
settings:
  model.score_source: false
variants:
  source_only: {config: source_only}
  gmm: {config: gmm}
  gmm_contrastive:
    config: gmm_contrastive
    grid: {model.loss.contrastive.weight: [0.01, 0.1, 1]}
