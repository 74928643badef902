# Office-Home, open-partial. Give it to source training and to adaptation alike.
data:
  split:
    shared: 10
    source_private: 5
    target_private: 50
    order: office_home
