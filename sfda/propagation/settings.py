"""The constants of label propagation."""

from dataclasses import dataclass

from sfda._utils.errors import check_range, positive


@dataclass(frozen=True)
class Settings:
    """The constants of label propagation, in the order of its stages.

    Args:
        duplicate_cosine: Images more similar than this are one node.
        neighbours: The most links that a node asks for. Among n nodes it asks for 1 + 0.4·√n.
        agreement_weight: How much a view gains by agreeing along the guide's links.
        confidence_weight: How much a view gains by its mean top probability.
        temperature: Of the soft labels, times the root of a view's median top logit above its mean.
        guide_share: The share in the similarity of a guide that is fully trusted.
        anchoring: How far a node holds to its own soft label, in mean degrees.
        warm_up: Below about this many nodes, smoothing fades.
        least_homophily: Smoothing and rejection fade if fewer links than this join equal classes.
        balancing: The strength of class mass normalisation.
        centroid_weight: The weight of an image's cosine to a class's centroid.
        presence_weight: The weight of a class's share and peak, which are low if it is absent.
        own_weight: The weight of an image's own soft label.
        sharpness: The power by which centroids and seeds favour a class's surest members.
        patience: Among n nodes, unknown scores are scaled by n / (n + patience).
        foreign_entropy: A stream is foreign if the source model's mean entropy is above this,
        foreign_agreement: and every view's agreement along the links is below this.
        label_anchoring: How far a labelled image holds to its label, in mean degrees.
        label_reach: Labels alone decide for a node that has this share of its value from them.
    """

    duplicate_cosine: float = 0.86
    neighbours: int = 10
    agreement_weight: float = 6.0
    confidence_weight: float = 13.0
    temperature: float = 1.0
    guide_share: float = 0.8
    anchoring: float = 0.06
    warm_up: float = 24.0
    least_homophily: float = 0.3
    balancing: float = 2.7
    centroid_weight: float = 5.5
    presence_weight: float = 0.65
    own_weight: float = 0.5
    sharpness: float = 5.0
    patience: float = 25.0
    foreign_entropy: float = 0.6
    foreign_agreement: float = 0.22
    label_anchoring: float = 10.0
    label_reach: float = 0.5

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_range(name, value, 0, 1 if name in ("duplicate_cosine", "guide_share") else 1e3)
        for name in ("neighbours", "temperature", "anchoring", "sharpness", "label_reach"):
            positive(name, getattr(self, name))
