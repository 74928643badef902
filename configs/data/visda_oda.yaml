# VisDA-2017, open-set. Give it to source training and to adaptation alike.
data:
  split:
    shared: 6
    source_private: 0
    target_private: 6
    order: visda
