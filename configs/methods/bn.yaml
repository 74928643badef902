# Test-batch BN: normalise each batch with its own statistics, and train nothing.
model:
  loss: {}
  predictor:
    class_path: sfda.predictors.EntropyPredictor
    init_args:
      threshold: 1.0  # It knows no unknown class. Under category shift, try --model.threshold 0.5.
  norm: batch
data:
  batch_size: 64
