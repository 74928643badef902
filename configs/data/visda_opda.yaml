# VisDA-2017, open-partial. Give it to source training and to adaptation alike.
data:
  split:
    shared: 6
    source_private: 3
    target_private: 3
    order: visda
