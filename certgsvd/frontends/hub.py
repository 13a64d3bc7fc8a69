"""Builds the models of timm and of transformers by name."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from certgsvd.core.errors import InputError
from certgsvd.frontends.pytorch.isolation import silence, summary

# The mean and the std that turn pixels from 0 to 1 into a model's input.
Normalization = tuple[tuple[float, ...], tuple[float, ...]]
# A model, the shape of its input if that is known, and a function that finds its normalisation.
Published = tuple[nn.Module, tuple[int, ...] | None, Callable[[], Normalization | None]]

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def _timm_model(name: str, pretrained: bool) -> Published:
    try:
        import timm
    except ImportError as error:
        raise InputError("timm models need the timm package; run: pip install timm") from error
    try:
        with silence():
            module = timm.create_model(name, pretrained=pretrained)
    except Exception as error:
        raise InputError(
            f"timm cannot build or download '{name}' ({summary(error)}); check the name against "
            "timm.list_pretrained(), or give a local file with --weights"
        ) from error
    config = timm.data.resolve_model_data_config(module)
    return module, tuple(config["input_size"]), lambda: (tuple(config["mean"]), tuple(config["std"]))


def _transformers_model(name: str, pretrained: bool) -> Published:
    """A classifier or an encoder, on the Hub or in a folder. No pickle and none of its own code is run."""
    try:
        import transformers
    except ImportError as error:
        raise InputError("hf models need the transformers package; run: pip install transformers") from error
    missing: list[str] = []
    try:
        with silence():
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            kind = getattr(transformers, _auto_class(config, pretrained))
            if pretrained:
                module, report = kind.from_pretrained(
                    name,
                    config=config,
                    use_safetensors=True,
                    trust_remote_code=False,
                    output_loading_info=True,
                )
                missing = sorted(report["missing_keys"])
            else:
                module = kind.from_config(config, trust_remote_code=False)
    except Exception as error:
        raise InputError(
            f"transformers cannot build or download '{name}' ({summary(error)}); it must be a classifier or "
            "an encoder with safetensors weights and no code of its own, or else use file.py:factory"
        ) from error
    if missing and all(key.startswith("pooler.") for key in missing):
        module.pooler = None  # Many encoders are published without one.
    elif missing:
        raise InputError(
            f"'{name}' has no weights for '{missing[0]}', which would be random; name a model that was "
            "trained whole, or use file.py:factory"
        )
    if takes_tokens(module):
        return module, None, lambda: None
    return module, _shape(config), partial(_processor_normalization, name, config)


def takes_tokens(module: nn.Module) -> bool:
    return getattr(module, "main_input_name", None) == "input_ids"


def _auto_class(config: Any, pretrained: bool) -> str:
    """The classifier that the checkpoint was saved as, or else its bare encoder."""
    from transformers import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING

    saved = "".join(config.architectures or ())
    if "ForSequenceClassification" in saved:
        return "AutoModelForSequenceClassification"
    # With weights of the user's own, or no word on the head, an image model is taken to classify.
    classifies = "ForImageClassification" in saved or not (pretrained and saved)
    known = type(config) in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    return "AutoModelForImageClassification" if classifies and known else "AutoModel"


def _processor_normalization(name: str, config: Any) -> Normalization | None:
    """Measured on a black and a white image, since processors also rescale and shift in their own ways.

    A folder that holds a model alone publishes none.
    """
    has_processor = hasattr(config, "pretrained_cfg") or any(
        Path(name, file).is_file() for file in PROCESSOR_FILES
    )
    if Path(name).is_dir() and not has_processor:
        return None
    try:
        with silence():
            from transformers import AutoImageProcessor

            processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            black, white = (
                _processed(processor, getattr(config, "num_channels", 3), level) for level in (0, 255)
            )
    except Exception as error:
        raise InputError(
            f"the image processor of '{name}' cannot be loaded or run ({summary(error)}), so its mean and "
            "std are not known; give them with --mean and --std, or --mean 0 --std 1 for normalised samples"
        ) from error
    std = 1 / (white - black)
    mean = -black * std
    return _as_stated(mean, getattr(processor, "image_mean", None)), _as_stated(
        std, getattr(processor, "image_std", None)
    )


def _processed(processor: Any, channels: int, level: int) -> np.ndarray:
    """What the processor makes of each channel of a plain image, away from any padding."""
    image = np.full((64, 64, channels), level, np.uint8)
    pixels = processor(images=image, return_tensors="pt")["pixel_values"][0].double().numpy()
    return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2]


def _as_stated(measured: np.ndarray, stated: Any) -> tuple[float, ...]:
    """The stated values if they are the measured ones, so that no rounding enters the graph."""
    if np.shape(stated) == measured.shape and np.allclose(measured, stated, 1e-5, 1e-6):
        return tuple(map(float, stated))
    return tuple(float(f"{round(value, 6) + 0:.4g}") for value in measured)


def _shape(config: object) -> tuple[int, ...] | None:
    size, channels = getattr(config, "image_size", None), getattr(config, "num_channels", None)
    if size is None or channels is None:
        return None
    return (channels, size, size) if isinstance(size, int) else (channels, *size)


# By the prefix of the model's name. The second argument says whether to fetch the published weights.
HUBS: dict[str, Callable[[str, bool], Published]] = {"timm": _timm_model, "hf": _transformers_model}
