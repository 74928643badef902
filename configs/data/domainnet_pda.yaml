# DomainNet-345, partial-set. Give it to source training and to adaptation alike.
data:
  split:
    shared: 200
    source_private: 145
    target_private: 0
    order: domainnet
