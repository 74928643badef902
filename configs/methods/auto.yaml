# The default: class evidence pooled over a neighbour graph of the stream, with no backward pass.
# docs/auto.md tells how the settings were chosen.
model:
  loss: {}
  memories:
    reservoir:
      class_path: sfda.memory.Reservoir
    graph:
      class_path: sfda.memory.NeighbourGraph
      init_args:
        anchoring: 0.05
  predictor:
    class_path: sfda.predictors.GraphPredictor
    init_args:
      threshold: 0.48
      calm: 0.2
  norm: tapered
data:
  batch_size: 64
