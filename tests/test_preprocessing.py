"""A network gets the pixels that its owner's transform would have given it."""

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_wrapping import HALVES, IMAGENET, NAMES, pooled
from torchvision import transforms as T
from torchvision.models import ResNet50_Weights
from torchvision.transforms import v2
from torchvision.transforms.v2.functional import to_pil_image

from sfda import InputError, SourceModel
from sfda.models import Preprocessing

NORMALISE = [T.ToTensor(), T.Normalize(*IMAGENET)]
BICUBIC = T.InterpolationMode.BICUBIC


def noise(height, width):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(256, (3, height, width), generator=generator, dtype=torch.uint8)


@given(
    st.tuples(st.integers(20, 70), st.integers(20, 70)),
    st.integers(8, 19),
    st.integers(0, 9),
)
def test_resize_and_crop_take_torchvisions_pixels(shape, size, margin):
    image, preprocessing = noise(*shape), Preprocessing(size, margin=margin, keep_aspect=True)
    expected = v2.CenterCrop(size)(v2.Resize(size + margin)(image))
    assert torch.equal(preprocessing.crop(preprocessing.resize(image[None]))[0], expected)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (T.Compose([T.Resize((96, 96)), *NORMALISE]), Preprocessing(96, *IMAGENET)),
        (
            T.Compose([T.Resize((16, 64), BICUBIC), T.ToTensor()]),
            Preprocessing((16, 64), interpolation="bicubic"),
        ),
        (
            T.Compose([T.Resize((36, 18)), T.CenterCrop((32, 16)), *NORMALISE]),
            Preprocessing((32, 16), *IMAGENET, margin=(4, 2)),
        ),
        (
            T.Compose([T.Resize(37), T.CenterCrop(32), *NORMALISE]),
            Preprocessing(32, *IMAGENET, 5, keep_aspect=True),
        ),
        (
            v2.Compose([v2.Resize((20, 20)), v2.ToDtype(torch.float, True), v2.Normalize(*HALVES)]),
            Preprocessing(20, *HALVES),
        ),
        (
            T.Compose([T.ToTensor(), lambda x: x.flip(0), T.Normalize(*IMAGENET)]),
            Preprocessing(None, *IMAGENET, bgr=True),
        ),
        (T.Compose(NORMALISE), Preprocessing(None, *IMAGENET)),
        (ResNet50_Weights.IMAGENET1K_V2.transforms(), Preprocessing(224, *IMAGENET, 8, True)),
        (
            timm.data.create_transform(48, interpolation="bicubic", crop_pct=0.9),
            Preprocessing(48, *IMAGENET, 5, True, "bicubic"),
        ),
    ],
)
def test_transform_becomes_the_same_preprocessing(transform, expected):
    found = SourceModel.wrap(pooled(), NAMES, transform=transform).preprocessing
    assert vars(found) == vars(expected) | {"flips": False}


@pytest.mark.parametrize(
    "step",
    [
        T.RandomResizedCrop(32),
        T.Compose([T.Resize((32, 32)), T.RandomHorizontalFlip()]),
        T.Resize(32),  # Its size depends on the image's shape.
        T.CenterCrop(32),
        T.Compose([T.Resize((32, 32)), T.Lambda(lambda image: image.rotate(90))]),
    ],
)
def test_transform_that_cannot_be_repeated_is_refused(step):
    with pytest.raises(InputError, match="The transform is not"):
        SourceModel.wrap(pooled(), NAMES, transform=T.Compose([step, T.ToTensor()]))


@pytest.mark.parametrize("size", [(24, 24), (16, 48)])
def test_given_size_is_a_plain_resize(size):
    network, image = timm.create_model("test_resnet", num_classes=3), noise(50, 70)
    model = SourceModel.wrap(network, NAMES, image_size=size, mean=IMAGENET[0], std=IMAGENET[1])
    model.save("model")
    model, seen = SourceModel.load("model"), []
    model.backbone.register_forward_pre_hook(lambda _, args: seen.append(args[0][0]))
    model(image[None])
    expected = T.Compose([T.Resize(size), *NORMALISE])(to_pil_image(image))
    torch.testing.assert_close(seen[0], expected, atol=1.01 / 255 / 0.224, rtol=0)


def test_thin_strip_is_cut_before_it_is_scaled():
    strip = torch.zeros(1, 3, 2, 2_000_000, dtype=torch.uint8)
    strip[..., 999_990:1_000_010] = 200
    assert Preprocessing(224, keep_aspect=True).resize(strip).unique().tolist() == [200]
