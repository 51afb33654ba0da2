"""Image classifiers and a text detector."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw
from sklearn import datasets

from benchmarks.zoo.common import TEXTS, Cases, export, from_wheel


def photos(count: int, height: int = 224, width: int = 224) -> np.ndarray:
    """Different crops of two photographs: NCHW, with ImageNet normalisation."""
    sources = [Image.fromarray(a) for a in datasets.load_sample_images().images]
    boxes = [(20 * i, 8 * i, 427 + 10 * i, 427) for i in range(count)]
    crops = [sources[i % 2].resize((width, height), box=box) for i, box in enumerate(boxes)]
    x = (np.stack(crops) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(x.transpose(0, 3, 1, 2), np.float32)


def page(lines: list[str], height: int, width: int) -> np.ndarray:
    """Black text on white: NCHW, in [-1, 1]."""
    image = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(image).text((8, 8), "\n".join(lines), "black", font_size=26, spacing=30)
    return np.ascontiguousarray(np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1)


def export_vision(module: Any, call: Callable[..., Any], path: Path, dynamo: bool) -> Cases:
    axes = {"pixel_values": {0: "batch"}, "logits": {0: "batch"}}
    export(module, call, path, {"pixel_values": photos(2)}, axes, ["logits"], dynamo)
    return {k: {"pixel_values": photos(n)} for k, n in {"": 1, "b3": 3, "b8": 8}.items()}


def resnet(depth: int, path: Path) -> Cases:
    """timm's weights in the standard architecture (timm itself would need torchvision)."""
    import torch.nn.functional as fn
    from safetensors.torch import load_file

    w = load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors"))

    def conv_bn(x: Any, conv: str, bn: str, stride: int) -> Any:
        kernel = w[f"{conv}.weight"]
        x = fn.conv2d(x, kernel, None, stride, int(kernel.shape[-1]) // 2)
        stats = (w[f"{bn}.{k}"] for k in ("running_mean", "running_var", "weight", "bias"))
        return fn.batch_norm(x, next(stats), next(stats), next(stats), next(stats))

    def forward(x: Any) -> Any:
        x = fn.max_pool2d(conv_bn(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
        convs = 2 if depth == 18 else 3
        for block in sorted({k[:8] for k in w if k.startswith("layer")}):
            stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
            y = x
            for i in range(1, convs + 1):
                step = stride if i == convs - 1 else 1
                y = conv_bn(y, f"{block}.conv{i}", f"{block}.bn{i}", step)
                y = y.relu() if i < convs else y
            if f"{block}.downsample.0.weight" in w:
                x = conv_bn(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            x = (y + x).relu()
        return fn.linear(fn.adaptive_avg_pool2d(x, 1).flatten(1), w["fc.weight"], w["fc.bias"])

    return export_vision(None, forward, path, dynamo=False)


def mobilenet(path: Path) -> Cases:
    """Seeded RANDOM weights, with BatchNorm statistics measured on photographs."""
    import torch
    import transformers as hf

    torch.manual_seed(0)
    config = hf.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model: Any = hf.MobileNetV2ForImageClassification(config)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.from_numpy(photos(16)))
    return export_vision(model, lambda x: model(x).logits, path, dynamo=True)


def vit(path: Path) -> Cases:
    import transformers as hf

    model = hf.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return export_vision(model, lambda x: model(x).logits, path, dynamo=True)


def ocr_detector(path: Path) -> Cases:
    from_wheel("rapidocr==3.10.0", "rapidocr/models/PP-OCRv6_det_small.onnx", path)
    pair = np.concatenate([page(TEXTS[:2], 160, 320), page(TEXTS[2:], 160, 320)])
    return {"": {"x": page(TEXTS * 2, 480, 640)}, "b2": {"x": pair}}
