# VisDA-2017, partial-set. Give it to source training and to adaptation alike.
data:
  split:
    shared: 6
    source_private: 6
    target_private: 0
    order: visda
