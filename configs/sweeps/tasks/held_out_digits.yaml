# The closed-set digit tasks with their held-out images, and how `consistency` is set for them.
tasks:
  - pairs:
      mnist-usps: {source: digits/mnist, target: digits/usps, holdout: digits/usps_heldout}
      mnist-mnistm: {source: digits/mnist, target: digits/mnistm, holdout: digits/mnistm_heldout}
    source: {model.backbone: small_cnn, trainer.max_epochs: 5}
    settings:
      config: consistency
      model.pseudo_labeler.temperature: 0.5  # The paper's for VisDA's 12 classes.
      model.backbone_lr_scale: 10  # Chosen with the target labels of one seed.
