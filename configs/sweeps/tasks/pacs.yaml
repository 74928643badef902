# The small suite's PACS tasks.
tasks:
  - pairs:
      photo-cartoon: {source: pacs/photo, target: pacs/cartoon}
      photo-sketch: {source: pacs/photo, target: pacs/sketch}
    shifts:
      pda: {data.split: {shared: 4, source_private: 3}}
      oda: {data.split: {shared: 4, target_private: 3}}
      opda: {data.split: {shared: 3, source_private: 2, target_private: 2}}
    source:
      model.backbone: resnet18.tv_in1k
      model.image_size: 128
      data.batch_size: 32
      trainer.max_steps: 100
    settings:
      data.batch_size: 64
