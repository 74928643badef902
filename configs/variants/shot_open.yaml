# After `shot`: its open-set form. The images of high entropy are left out, and then rejected.
model:
  pseudo_labeler:
    init_args:
      open_set: true
  predictor:
    class_path: sfda.predictors.EntropySplitPredictor
    init_args:
      threshold: null
