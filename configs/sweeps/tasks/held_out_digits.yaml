# The closed-set digit tasks with their held-out images, for the `consistency` preset.
tasks:
  - pairs:
      mnist-usps: {source: digits/mnist, target: digits/usps, holdout: digits/usps_heldout}
      mnist-mnistm: {source: digits/mnist, target: digits/mnistm, holdout: digits/mnistm_heldout}
    source: {model.backbone: small_cnn, trainer.max_epochs: 5}
    settings: {config: consistency}
