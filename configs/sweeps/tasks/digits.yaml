# The small suite's digit tasks.
tasks:
  - pairs:
      mnist-usps: {source: digits/mnist, target: digits/usps}
      mnist-mnistm: {source: digits/mnist, target: digits/mnistm}
    shifts:
      pda: {data.split: {shared: 5, source_private: 5}}
      oda: {data.split: {shared: 5, target_private: 5}}
      opda: {data.split: {shared: 5, source_private: 2, target_private: 3}}
    source:
      model.backbone: small_cnn
      trainer.max_epochs: 5
    settings:
      data.batch_size: 64
