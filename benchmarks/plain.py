"""The methods as a careful person would write them in plain PyTorch, with none of our shortcuts.

They are vectorised, and use torchvision's loader and transforms and an ordinary network.
"""

from collections.abc import Callable
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from workload import BATCH, Stopwatch, Workload

from sfda import SourceModel
from sfda.losses.contrastive import supervised_contrastive
from sfda.models import Architecture
from sfda.types import normalized_entropy

Step = Callable[[Tensor, Tensor], Tensor | None]


class Network(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        *parts, self.preprocessing = Architecture(work.network).build(work.classes, None, False)
        self.backbone, self.bottleneck, self.head = parts
        self.load_state_dict(SourceModel.load(work.model).state_dict())
        self.projector = nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 128))
        self.normalize = v2.Normalize(self.preprocessing.mean, self.preprocessing.std)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.bottleneck(self.backbone(self.normalize(images)))
        return self.head(features).float(), features.float()


def source_only(network: Network) -> Step:
    @torch.no_grad()
    def step(images: Tensor, labels: Tensor) -> None:
        normalized_entropy(network(images)[0])

    return step


def simulated_ce(network: Network) -> Step:
    return lambda images, labels: F.cross_entropy(network(images)[0], labels)


def source(network: Network) -> Step:
    return simulated_ce(network.train())


def comet(network: Network) -> Step:
    teacher = deepcopy(network).requires_grad_(False)
    jitter = v2.ColorJitter(0.4, 0.3, 0.5, 0.06)
    warp = v2.RandomAffine(
        15, (0.125, 0.125), (0.9, 1.1), interpolation=v2.InterpolationMode.BILINEAR
    )
    view = v2.Compose([jitter, warp, v2.GaussianBlur(5, (0.001, 0.5)), v2.GaussianNoise(0, 0.005)])
    prototypes = torch.randn_like(network.head.weight).detach()

    def step(images: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad():
            for slow, fast in zip(teacher.parameters(), network.parameters(), strict=True):
                slow.lerp_(fast, 0.001)
            guess = teacher(images)[0]
            ranks = normalized_entropy(guess).argsort().argsort()
            known, unknown, classes = ranks < BATCH / 4, ranks >= BATCH * 3 / 4, guess.argmax(dim=1)
        (logits, features), (_, augmented) = network(images), network(view(images))
        vectors = network.projector(torch.cat([features, augmented, prototypes[classes]])).float()
        repelled = torch.cat([unknown, unknown, torch.zeros_like(unknown)])
        loss = supervised_contrastive(vectors, classes.repeat(3), known.repeat(3), 0.1, repelled)
        entropy = normalized_entropy(logits)
        return loss + 0.01 * (entropy[known].mean() - entropy[unknown].mean())

    return step


def gmm(network: Network) -> Step:
    network.train()
    classes, device = network.head.out_features, network.head.bias.device
    reduction = torch.randn(256, 64, dtype=torch.double, device=device) / 16
    mass, sums, squares = (reduction.new_zeros(classes, *[64] * rank) for rank in range(3))

    def step(images: Tensor, labels: Tensor) -> Tensor:
        logits, features = network(images)
        probs = logits.softmax(dim=1)
        with torch.no_grad():
            points, shares = features.double() @ reduction, probs.double()
            mass.add_(shares.sum(dim=0))
            sums.add_(shares.T @ points)
            squares.add_(torch.einsum("ik,ia,ib->kab", shares, points, points))
            means = sums / mass[:, None]
            spread = squares / mass[:, None, None] - means[:, :, None] * means[:, None]
            spread = spread + 1e-4 * torch.eye(64, device=device)
            densities = torch.distributions.MultivariateNormal(means, spread).log_prob(
                points[:, None]
            )
            ranks = normalized_entropy(densities).argsort().argsort()
        signs = (ranks >= BATCH * 3 / 4).float() - (ranks < BATCH / 4).float()
        return 1e-3 * (signs * (probs / 0.1).logsumexp(dim=1)).sum()

    return step


def consistency(network: Network) -> Step:
    network.train()
    strong = v2.Compose(
        [v2.ToDtype(torch.uint8, True), v2.RandAugment(), v2.ToDtype(torch.float, True)]
    )

    def step(images: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad():
            weak = network(images)[0]
        logits = network(torch.stack([strong(image) for image in images]))[0]
        losses = F.cross_entropy(logits, (weak / 0.5).softmax(dim=1), reduction="none")
        return (weak.softmax(dim=1).amax(dim=1) * losses).mean()

    return step


METHODS = {
    make.__name__: make for make in (source, source_only, comet, simulated_ce, gmm, consistency)
}


def run_plain(preset: str, work: Workload, watch: Stopwatch) -> None:
    network = Network(work).to(work.device).eval()
    side, size = network.preprocessing.side, network.preprocessing.image_size
    read = [
        v2.Resize((side, side)),
        v2.CenterCrop(size),
        v2.ToImage(),
        v2.ToDtype(torch.float, True),
    ]
    loader = DataLoader(ImageFolder(work.images, v2.Compose(read)), BATCH, num_workers=work.workers)
    step = METHODS[preset](network)
    optimizer = torch.optim.SGD(network.parameters(), 1e-6, momentum=0.9, nesterov=True)
    for images, labels in loader:
        with work.autocast():
            loss = step(images.to(work.device), labels.to(work.device))
        if loss is not None:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        watch.lap()
