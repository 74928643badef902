# The default: label propagation over a neighbour graph of the stream, with no backward pass.
# docs/auto.md lists the settings, and tells how they were chosen.
model:
  loss: {}
  memories:
    reservoir:
      class_path: sfda.memory.Reservoir
    evidence:
      class_path: sfda.memory.LabelPropagation
  predictor:
    class_path: sfda.predictors.PropagationPredictor
data:
  batch_size: 64
