"""Exports the networks that are timed. Those with no published weights here get seeded random ones."""

import torch
from torch import nn


def export(model, path, side=224):
    torch.onnx.export(
        model.eval(),
        (torch.zeros(2, 3, side, side),),
        path,
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        external_data=False,
        verbose=False,
    )


class Logits(nn.Module):
    def __init__(self, classifier):
        super().__init__()
        self.classifier = classifier

    def forward(self, x):
        return self.classifier(x).logits


def settled(make, side=224):
    """Random weights, with the batch statistics that training would leave, so that activations have a usual size."""
    torch.manual_seed(0)
    model = make()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, side, side)], model)
    return model


def classifier(repository, path):
    from transformers import AutoModelForImageClassification

    export(Logits(AutoModelForImageClassification.from_pretrained(repository)), path)


def mobilenet_v2(path):
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    config = MobileNetV2Config(tf_padding=False, num_labels=1000)
    export(settled(lambda: Logits(MobileNetV2ForImageClassification(config))), path)


def efficientnet_b0(path):
    from transformers import EfficientNetConfig, EfficientNetForImageClassification

    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}
    config = EfficientNetConfig(**sizes, num_labels=1000)
    model = settled(lambda: Logits(EfficientNetForImageClassification(config)))
    model.classifier.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)  # OpenVINO refuses a window larger than the image
    export(model, path)


def _two_convolutions(channels, filters):
    sizes = ((channels, filters), (filters, filters))
    parts = ((nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), nn.ReLU()) for a, b in sizes)
    return nn.Sequential(*(layer for part in parts for layer in part))


class Level(nn.Module):
    """One level of a U-Net, around those below it."""

    def __init__(self, channels, filters, below):
        super().__init__()
        self.down, self.up = _two_convolutions(channels, filters), _two_convolutions(2 * filters, filters)
        inner = Level(filters, 2 * filters, below - 1) if below > 1 else _two_convolutions(filters, 2 * filters)
        self.below = nn.Sequential(nn.MaxPool2d(2), inner, nn.ConvTranspose2d(2 * filters, filters, 2, stride=2))

    def forward(self, x):
        skip = self.down(x)
        return self.up(torch.cat([skip, self.below(skip)], 1))


def unet(path):
    export(settled(lambda: nn.Sequential(Level(3, 32, 4), nn.Conv2d(32, 2, 1)), 64), path, 256)


class GroupedBlock(nn.Module):
    def __init__(self, channels, width, stride):
        super().__init__()

        def convolution(*sizes, **settings):
            return nn.Sequential(nn.Conv2d(*sizes, bias=False, **settings), nn.BatchNorm2d(sizes[1]))

        grouped = convolution(width, width, 3, stride, padding=1, groups=32)
        steps = convolution(channels, width, 1), nn.ReLU(), grouped, nn.ReLU(), convolution(width, 2 * width, 1)
        self.steps = nn.Sequential(*steps)
        self.shortcut = nn.Identity() if channels == 2 * width else convolution(channels, 2 * width, 1, stride)

    def forward(self, x):
        return torch.relu(self.steps(x) + self.shortcut(x))


def resnext50(path):
    def make():
        layers = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
        channels = 64
        for width, count in ((128, 3), (256, 4), (512, 6), (1024, 3)):
            for number in range(count):
                layers.append(GroupedBlock(channels, width, 2 if number == 0 and width > 128 else 1))
                channels = 2 * width
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))

    export(settled(make), path)


class Attention(nn.Module):
    def forward(self, q, k, v):
        return torch.softmax(q @ k.transpose(-1, -2) / 8, -1) @ v


def attention(path):
    inputs = tuple(torch.zeros(3, 1, 6, 1500, 64))
    torch.onnx.export(Attention().eval(), inputs, path, input_names=list("qkv"), external_data=False, verbose=False)


def perceptron(path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))
    torch.onnx.export(model.eval(), torch.zeros(1, 64), path, input_names=["x"], external_data=False, verbose=False)
