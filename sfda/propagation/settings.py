"""The constants of label propagation."""

from dataclasses import dataclass

from sfda._utils.errors import InputError, check_range, positive


@dataclass(frozen=True)
class Settings:
    """The constants of label propagation, in the order of its stages.

    Args:
        width: The source model's embeddings are hashed to this many channels, if they have more.
        duplicate_cosine: Images more similar than this are one node.
        neighbours: The most links that a node asks for. Among n nodes it asks for 1 + 0.4·√n.
        rank_decay: The link to a node's r-th nearest is weakened by r to this power.
        agreement_weight: How much a view gains by agreeing along the guide's links,
        confidence_weight: and by its mean top probability.
        guide_share: The share in the similarity of a guide that is fully trusted.
        few_classmates: The graph counts half if a node has this many others in its class.
        anchoring: How far a node holds to its own soft label, in mean degrees.
        balance_by_spread: An unsure model's class masses are equalised if there are many clusters,
        balance_by_agreement: or if removing its mean logits makes neighbours agree more.
        sharpness: The power by which a centroid favours its class's surest members.
        centroid_weight: The weight of an image's cosine to a class's centroid.
        presence_weight: The weight of a class's share and peak, which are low if it is absent.
        own_weight: The weight of an image's own soft label.
        unknown_bias: The log-odds that an image is unknown, before the next seven lower them.
        known_by_confidence: The weight of its class's final probability,
        known_by_neighbours: of that class's propagated probability,
        known_by_centroid: of its cosine to that class's centroid, less that of a close image,
        known_by_names: of its top zero-shot logit, less ``name_logit``, as far as names count,
        known_by_agreement: of the best view's agreement along the links,
        known_while_short: of 1/√n, among n nodes,
        known_while_sparse: and of how far it lacks classmates, or links to the graph.
        name_logit: SigLIP's logit, without its bias, for an image that a name just fits.
        label_anchoring: How far a labelled image holds to its label, in mean degrees.
        label_reach: Labels alone decide for a node that has this share of its value from them.
    """

    width: int = 512
    duplicate_cosine: float = 0.86
    neighbours: int = 10
    rank_decay: float = 1.5
    agreement_weight: float = 5.0
    confidence_weight: float = 9.0
    guide_share: float = 0.8
    few_classmates: float = 1.7
    anchoring: float = 0.06
    balance_by_spread: float = 10.0
    balance_by_agreement: float = 28.0
    sharpness: float = 4.5
    centroid_weight: float = 18.0
    presence_weight: float = 2.8
    own_weight: float = 0.65
    unknown_bias: float = 4.6
    known_by_confidence: float = 3.1
    known_by_neighbours: float = 3.0
    known_by_centroid: float = 12.5
    known_by_names: float = 0.35
    known_by_agreement: float = 2.7
    known_while_short: float = 18.0
    known_while_sparse: float = 2.5
    name_logit: float = 8.0
    label_anchoring: float = 10.0
    label_reach: float = 0.2

    def __post_init__(self) -> None:
        highest = {"width": 1e4, "duplicate_cosine": 1, "guide_share": 1, "label_reach": 1}
        for name, value in vars(self).items():
            check_range(name, value, 0, highest.get(name, 1e3))
        for name in ("anchoring", "sharpness", "label_reach"):
            positive(name, getattr(self, name))
        for name in ("width", "neighbours"):
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise InputError(f"{name} must be a whole number from 1 on, got {value}.")
