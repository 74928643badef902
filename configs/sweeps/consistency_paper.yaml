# The own rows of Tables 1 to 6 and Figures 3 to 5 of "Consistency Regularization for
# Generalizable Source-free Domain Adaptation" (Tang et al., 2023).
# VisDA's score is the mean over classes: report it with --metric metrics.known_accuracy.
tasks:
  - pairs:  # The test folder needs the challenge's labelled image_list.txt.
      visda: {source: visda/train, target: visda/validation, holdout: visda/test}
    source: {model.backbone: resnet101.tv_in1k, model.lr: 1e-3, trainer.max_epochs: 10}
    settings: {config: consistency, model.pseudo_labeler.temperature: 0.5, trainer.max_epochs: 30}
  - pairs:
      ar-cl: {source: office_home/Art, target: office_home/Clipart}
      ar-pr: {source: office_home/Art, target: office_home/Product}
      ar-rw: {source: office_home/Art, target: office_home/Real World}
      cl-ar: {source: office_home/Clipart, target: office_home/Art}
      cl-pr: {source: office_home/Clipart, target: office_home/Product}
      cl-rw: {source: office_home/Clipart, target: office_home/Real World}
      pr-ar: {source: office_home/Product, target: office_home/Art}
      pr-cl: {source: office_home/Product, target: office_home/Clipart}
      pr-rw: {source: office_home/Product, target: office_home/Real World}
      rw-ar: {source: office_home/Real World, target: office_home/Art}
      rw-cl: {source: office_home/Real World, target: office_home/Clipart}
      rw-pr: {source: office_home/Real World, target: office_home/Product}
    source: {model.backbone: resnet50.tv_in1k}
    settings: {config: consistency}
  - pairs:  # The official lists, beside the domains' folders. The paper does not print its split.
      real-clipart:
        source: domainnet/real_train.txt
        target: domainnet/clipart_train.txt
        holdout: domainnet/clipart_test.txt
      real-painting:
        source: domainnet/real_train.txt
        target: domainnet/painting_train.txt
        holdout: domainnet/painting_test.txt
      painting-clipart:
        source: domainnet/painting_train.txt
        target: domainnet/clipart_train.txt
        holdout: domainnet/clipart_test.txt
      clipart-sketch:
        source: domainnet/clipart_train.txt
        target: domainnet/sketch_train.txt
        holdout: domainnet/sketch_test.txt
      sketch-painting:
        source: domainnet/sketch_train.txt
        target: domainnet/painting_train.txt
        holdout: domainnet/painting_test.txt
      real-sketch:
        source: domainnet/real_train.txt
        target: domainnet/sketch_train.txt
        holdout: domainnet/sketch_test.txt
      painting-real:
        source: domainnet/painting_train.txt
        target: domainnet/real_train.txt
        holdout: domainnet/real_test.txt
    shifts:
      closed: {config: data/domainnet126}
    source: {model.backbone: resnet34.tv_in1k}
    settings: {config: consistency}
variants:
  full: {}  # Tables 1 to 4, and the last row of Table 5.
  # Table 5.
  cr:
    model.pseudo_labeler: ThresholdLabeler
    model.pseudo_labeler.temperature: 0.5
    model.weightings: {class_wise: null, prototype: null}
    only: ^visda
  cr_ss: {model.weightings: {class_wise: null, prototype: null}, only: ^visda}
  cr_ss_pc: {model.weightings.class_wise: null, only: ^visda}
  cr_ss_cw: {model.weightings.prototype: null, only: ^(visda|ar-pr)}  # Also Figure 5.
  # Table 6.
  diversity:
    model.weightings.class_wise: null
    model.loss.diversity: DiversityLoss
    grid: {model.loss.diversity.init_args.weight: [1, 0.5, 0.1, 0.05, 0.01]}
    only: ^(visda|ar-cl|ar-rw)
  class_wise:
    grid: {model.memories.class_bank.init_args.min_confidence: [0.9, 0.6, 0.3, 0.1]}
    only: ^(visda|ar-cl|ar-rw)
  # Figure 3.
  no_strong_view: {model.loss.consistency.init_args.strong: false, only: ^visda}
  hard_labels: {model.pseudo_labeler.temperature: 0, only: ^visda}
  # Figure 4. The thresholds are ours.
  bernoulli: {model.pseudo_labeler.draw: true, only: ^(visda|ar-cl)}
  threshold_visda:
    model.pseudo_labeler: ThresholdLabeler
    model.pseudo_labeler.temperature: 0.5
    grid: &thresholds {model.pseudo_labeler.min_confidence: [0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95]}
    only: ^visda
  threshold_office_home:
    model.pseudo_labeler: ThresholdLabeler
    model.pseudo_labeler.temperature: 0.1
    grid: *thresholds
    only: ^ar-cl
