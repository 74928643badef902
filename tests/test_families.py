"""A small model of each timm and torchvision family wraps, steps, saves, reloads and exports."""

import pytest
import timm
import torch
from test_wrapping import NAMES, adapted
from torch.optim.swa_utils import update_bn

from sfda import InputError, SourceModel
from sfda.models.architecture import CUSTOM
from sfda.models.libraries import TORCHVISION, build_named, own_preprocessing
from sfda.models.network_state import network_state
from sfda.models.preprocessing import pair
from sfda.models.probing import find_inputs

pytestmark = pytest.mark.slow

# One or two for each module of timm.models and of torchvision.models, the largest last. The one
# left out, deepseek_vit, takes minutes and 10 GB.
TORCHVISION_NAMES = """
squeezenet1_1 shufflenet_v2_x0_5 mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_y_400mf
efficientnet_b0 googlenet densenet121 resnet18 inception_v3 convnext_tiny swin_t maxvit_t alexnet
"""
TIMM_NAMES = """
repvgg_a0 fastvit_t8 tiny_vit_5m_224 deit_tiny_distilled_patch16_224 levit_128s resnetv2_18
test_resnet test_vit test_convnext test_efficientnet test_nfnet test_mambaout test_vit_relpos
lambda_resnet26t cait_xxs24_224 coat_lite_tiny convit_tiny convmixer_768_32 cpubone_nano
crossvit_tiny_240 csatv2 cs3darknet_s cspnext_tiny davit_tiny densenet121 dla46x_c dpn48b
edgenext_xx_small efficientformer_l1 efficientformerv2_s0 efficientvim_m1 efficientvit_b0
efficientvit_m0 emo_1m eva02_tiny_patch14_224 fasternet_t0 focalnet_tiny_srf gcvit_xxtiny
ghostnet_050 hardcorenas_a hgnetv2_b0 hiera_tiny_224 sam2_hiera_tiny hrnet_w18_small iformer_t
inception_next_atto inception_v3 lcnetv2_small lowformer_b0 maxvit_pico_rw_256 poolformer_s12
gmlp_ti16_224 mobilenetv3_small_050 mobilevit_xxs mvitv2_tiny nest_tiny pit_ti_distilled_224
pvt_v2_b0 rdnet_tiny regnetx_002 repghostnet_050 repvit_m0_9 res2net50_26w_4s resnest14d rexnet_100
selecsls42b legacy_seresnet18 sequencer2d_s shvit_s1 skresnet18 starnet_s050 swiftformer_xs
swin_tiny_patch4_window7_224 swinv2_tiny_window8_256 swinv2_cr_tiny_224 tinynext_t tnt_s_patch16_224
tresnet_m twins_svt_small visformer_tiny vit_tiny_r_s16_p8_224 vitamin_small_224 volo_d1_224
ese_vovnet19b_slim_dw legacy_xception xception41 xcit_nano_12_p16_224 nextvit_small inception_v4
inception_resnet_v2 torchvision:vit_b_32 beit_base_patch16_224 naflexvit_base_patch16_gap
samvit_base_patch16_224 qwen3_vit_88m nasnetalarge pnasnet5large vgg11 torchvision:vgg11
gemma4_vit_167m mobilenetv5_base
"""
NETWORKS = [TORCHVISION + name for name in TORCHVISION_NAMES.split()] + TIMM_NAMES.split()


def at_a_small_size(name):
    for size in (64, 96):
        try:
            network = build_named(name, 3, size)
            find_inputs(network, size, 3)
        except InputError:
            continue
        return network, size
    network = build_named(name, 3, None)
    return network, own_preprocessing(network)["image_size"]


def assert_close(found, expected):
    assert (found - expected).abs().max() <= 1e-3 * expected.abs().max()


@pytest.mark.parametrize("name", NETWORKS)
def test_family(name):
    if not (name.startswith(TORCHVISION) or timm.is_model(name)):
        pytest.skip("This timm is older.")
    torch.manual_seed(0)
    network, size = at_a_small_size(name)
    for weight in network.parameters():  # Many a fresh head, or last layer of a block, is zero.
        if not weight.any():
            weight.data.normal_(std=0.02)
    with torch.no_grad():
        if network(noise := torch.rand(4, 3, *pair(size))).abs().max() > 1e4:  # As Inception's are.
            update_bn([noise], network)
    model = SourceModel.wrap(network, NAMES, image_size=size, mean=0, std=1)
    assert model.architecture.backbone != CUSTOM
    images = torch.rand(2, 3, *model.preprocessing.shape)
    with torch.no_grad():
        before = network(images)
        assert_close(model(images).logits, before)

    model = adapted(model, images)
    model.save("model")
    with torch.no_grad():
        after = model(images).logits
        assert not torch.equal(after, before)
        model = SourceModel.load("model")
        assert torch.equal(model(images).logits, after)
        network.load_state_dict(network_state(model).weights)
        assert_close(network.train().eval()(images), after)
