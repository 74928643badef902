# No adaptation: the source model, rejecting by entropy.
model:
  loss: {}
  predictor:
    class_path: sfda.predictors.EntropyPredictor
    init_args:
      threshold: 0.5
