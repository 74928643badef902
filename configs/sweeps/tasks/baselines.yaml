# The tasks of the comparison table: a closed set, where nobody rejects, and the small suite's
# open-partial shift. The epochs are those of the offline methods, cut short to keep it cheap.
tasks:
  - pairs: &digits
      mnist-usps: {source: digits/mnist, target: digits/usps}
      mnist-mnistm: {source: digits/mnist, target: digits/mnistm}
    source: &small_cnn {model.backbone: small_cnn, trainer.max_epochs: 5}
    settings: {model.threshold: 1, trainer.max_epochs: 3}
  - pairs: *digits
    shifts:
      opda: {data.split: {shared: 5, source_private: 2, target_private: 3}}
    source: *small_cnn
    settings: {trainer.max_epochs: 3}
  - pairs: &office
      amazon-webcam: {source: office31/amazon, target: office31/webcam}
    source: &resnet
      model.backbone: resnet18.tv_in1k
      model.image_size: 128
      data.batch_size: 32
      trainer.max_steps: 100
    settings: {model.threshold: 1, trainer.max_epochs: 10}
  - pairs: *office
    shifts:
      opda: {data.split: {shared: 10, source_private: 10, target_private: 11}}
    source: *resnet
    settings: {trainer.max_epochs: 10}
