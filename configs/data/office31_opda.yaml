# Office-31, open-partial. Give it to source training and to adaptation alike.
data:
  split:
    shared: 10
    source_private: 10
    target_private: 11
    order: office31
