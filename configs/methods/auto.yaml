# The default: class evidence pooled over a neighbour graph of the stream, with no backward pass.
# docs/auto.md tells how the settings were chosen.
model:
  loss: {}
  memories:
    reservoir:
      class_path: sfda.memory.Reservoir
    evidence:
      class_path: sfda.memory.PooledEvidence
      init_args:
        anchoring: 0.04
  predictor:
    class_path: sfda.predictors.EvidencePredictor
    init_args:
      threshold: 0.38
      calm: 0.2
  norm: tapered
data:
  batch_size: 64
