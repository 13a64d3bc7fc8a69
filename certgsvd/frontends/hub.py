"""Builds the models of timm and of transformers by name. Each comes with the shape of its input, if known."""

from collections.abc import Callable

from torch import nn

from certgsvd.errors import InputError
from certgsvd.frontends.pytorch.isolation import silence, summary

Built = tuple[nn.Module, tuple[int, ...] | None]


def _timm_model(name: str, pretrained: bool) -> Built:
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
    return module, tuple(timm.data.resolve_model_data_config(module)["input_size"])


def _transformers_model(name: str, pretrained: bool) -> Built:
    """An image classifier on the Hub or in a folder. Neither pickles nor the repository's code are run."""
    try:
        from transformers import AutoConfig, AutoModelForImageClassification
    except ImportError as error:
        raise InputError("hf models need the transformers package; run: pip install transformers") from error
    try:
        with silence():
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            if not pretrained:
                module = AutoModelForImageClassification.from_config(config, trust_remote_code=False)
                return module, _shape(config)
            module, report = AutoModelForImageClassification.from_pretrained(
                name, config=config, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
    except Exception as error:
        raise InputError(
            f"transformers cannot build or download '{name}' ({summary(error)}); it must be an image "
            "classifier with safetensors weights and no code of its own, or else use file.py:factory"
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"'{name}' has no weights for '{missing[0]}', which would be random; name a model that was "
            "trained to classify, or use file.py:factory"
        )
    return module, _shape(config)


def _shape(config: object) -> tuple[int, ...] | None:
    size, channels = getattr(config, "image_size", None), getattr(config, "num_channels", None)
    if size is None or channels is None:
        return None
    return (channels, size, size) if isinstance(size, int) else (channels, *size)


# By the prefix of the model's name. The second argument says whether to fetch the published weights.
HUBS: dict[str, Callable[[str, bool], Built]] = {"timm": _timm_model, "hf": _transformers_model}
