# DomainNet-345, open-partial. Give it to source training and to adaptation alike.
data:
  split:
    shared: 150
    source_private: 50
    target_private: 145
    order: domainnet
