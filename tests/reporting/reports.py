"""Models and certificates to report on, and readers of reports."""

import base64
import re
from dataclasses import replace
from xml.etree import ElementTree

import torch

from certgsvd.core.certificate.file import Certificate
from tests.nets import build

LAYER = "$\\x$<b>&名|`*a*"
MODEL = "</title><script>top.ran=1</script><img src=x onerror=top.ran=1> [a](b) @c #1 {{7*7}}\\|"


def classifier(seed, shape=(1, 8, 8)):
    generator = torch.Generator().manual_seed(seed)

    def body(builder, x):
        builder.layer = LAYER
        size = torch.Size(shape).numel()
        x = builder.dense(builder.reshape(x, (size,)), torch.randn(6, size, generator=generator) / 4)
        builder.layer = "head"
        return builder.dense(builder.activation(x, "relu"), torch.randn(3, 6, generator=generator))

    return replace(build(shape, body), name=MODEL)


def images(network):
    """Eight samples, of which the first is misclassified."""
    x = torch.rand(8, *network.input_shape, generator=torch.Generator().manual_seed(2))
    y = network(x).argmax(1)
    y[0] = (y[0] + 1) % 3
    return x, y


def edited(certificate, claim=None, model=None, tensors=None, **fields):
    """With some fields changed, and sealed again."""
    document = certificate.document
    fields["claim"] = document.claim.model_copy(update=claim)
    fields["model"] = document.model.model_copy(update=model)
    return Certificate(
        document.model_copy(update=fields), {**certificate.tensors, **(tensors or {})}
    ).sealed()


def pictures(page, media_type):
    return [
        base64.b64decode(data) for data in re.findall(f'data:{re.escape(media_type)};base64,([^"]+)', page)
    ]


def plot_texts(page):
    drawings = map(ElementTree.fromstring, pictures(page, "image/svg+xml"))
    return [text.text for drawing in drawings for text in drawing.iterfind(".//{*}text")]
