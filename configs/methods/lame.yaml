# LAME (Boudiaf et al., CVPR 2022), with test-time-adaptation's settings. It trains nothing.
# It is made for batches of few classes, and does harm on a shuffled stream of a small task.
model:
  loss: {}
  predictor:
    class_path: sfda.predictors.LaplacianPredictor
    init_args:
      threshold: 1.0  # It knows no unknown class. Under category shift, try --model.threshold 0.5.
      neighbours: 5
      affinity: rbf  # The authors also try knn, which corrects less.
  norm: frozen
data:
  batch_size: 64
