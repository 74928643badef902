# The small suite's Office-31 tasks. The classes are cut in sorted order, which is not the
# literature's, so these scores compare only with each other.
tasks:
  - pairs:
      webcam-amazon: {source: office31/webcam, target: office31/amazon}
      amazon-webcam: {source: office31/amazon, target: office31/webcam}
    shifts:
      pda: {data.split: {shared: 10, source_private: 21}}
      oda: {data.split: {shared: 10, target_private: 11}}
      opda: {data.split: {shared: 10, source_private: 10, target_private: 11}}
    source:
      model.backbone: resnet18.tv_in1k
      model.image_size: 128
      data.batch_size: 32
      trainer.max_steps: 100
    settings:
      data.batch_size: 64
