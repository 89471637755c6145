"""A concept bottleneck as a LightningModule. Concepts run from -1 for absent to 1 for present."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.nn import functional

import xai_torch as xt
from trainers.run import warm_then_cool

_STAGES, _GRID = 3, 4
_IMAGENET_MEAN, _IMAGENET_SCALE = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ResNetFeatures(nn.Module):
    """A pretrained ResNet's third stage, pooled to a grid, as most concepts have their place."""

    def __init__(self, name: str, frozen: bool) -> None:
        from transformers import ResNetModel  # Only this encoder needs it

        super().__init__()
        try:
            resnet: Any = ResNetModel.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise xt.InputError(
                f"Cannot load the ResNet {name!r}: {str(error).splitlines()[0]}"
            ) from error
        stages = list(resnet.encoder.stages)[:_STAGES]
        self.stages = nn.Sequential(resnet.embedder, *stages).requires_grad_(not frozen)
        self.frozen = frozen
        self.width = resnet.config.hidden_sizes[:_STAGES][-1] * _GRID**2

    def train(self, mode: bool = True) -> Self:
        # Frozen weights need their own BatchNorm statistics.
        return super().train(mode and not self.frozen)

    def forward(self, images: Tensor) -> Tensor:
        mean, scale = images.new_tensor([_IMAGENET_MEAN, _IMAGENET_SCALE])[..., None, None]
        standard = ((images - mean) / scale).contiguous(memory_format=torch.channels_last)
        return functional.adaptive_avg_pool2d(self.stages(standard), _GRID).flatten(1)


def _features(encoder: str, size: Sequence[int], frozen: bool) -> tuple[nn.Module, int]:
    if encoder != "cnn":
        resnet = ResNetFeatures(encoder, frozen)
        return nn.Sequential(resnet, nn.BatchNorm1d(resnet.width, affine=False)), resnet.width
    layers: list[nn.Module] = []
    channels = 3
    height, width = size
    while not layers or height * width > 64:
        wider = min(128, 32 << len(layers) // 3)
        height, width = (height + 1) // 2, (width + 1) // 2
        layers += [
            nn.Conv2d(channels, wider, 3, 2, 1, bias=False),
            nn.BatchNorm2d(wider),
            nn.ReLU(),
        ]
        channels = wider
    layers += [nn.Flatten(), nn.Linear(channels * height * width, 128), nn.ReLU()]
    return nn.Sequential(*layers), 128


class Bottleneck(pl.LightningModule):
    """`model` is the `ConceptBottleneck`. `stage` is what learns: concepts, head or joint."""

    def __init__(
        self,
        concepts: list[str],
        classes: list[Any],
        encoder: str,
        size: list[int],
        frozen: bool,
        hidden: list[int],
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        features, width = _features(encoder, size, frozen)
        widths = [len(concepts), *hidden]
        layers = [layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), nn.SiLU())]
        outputs = len(classes) if len(classes) > 2 else 1
        head = nn.Sequential(*layers, nn.Linear(widths[-1], outputs))
        scores = nn.Sequential(features, nn.Linear(width, len(concepts)))
        self.model = xt.ConceptBottleneck(nn.Sequential(scores, nn.Tanh()), head, concepts)
        unfrozen = [parameter for parameter in scores.parameters() if parameter.requires_grad]
        self._learners = {
            "concepts": unfrozen,
            "head": [*head.parameters()],
            "joint": [*unfrozen, *head.parameters()],
        }
        self.stage, self.learning_rate, self.concept_weight = "joint", 3e-3, 1.0

    def start_from(self, attributes: Tensor) -> None:
        """Each concept begins at its frequency, which a small learning rate is slow to reach."""
        last = self.model.encoder.get_submodule("0.1")
        means = attributes.sum(0) / (attributes.abs().sum(0) + 2)
        last.get_parameter("bias").data = means.atanh()

    def learn(self, stage: str, learning_rate: float, concept_weight: float = 1.0) -> Self:
        self.stage, self.learning_rate, self.concept_weight = stage, learning_rate, concept_weight
        # DDP waits for the gradient of every parameter that asks for one.
        self.requires_grad_(False)
        for parameter in self._learners[stage]:
            parameter.requires_grad_()
        return self

    def forward(self, images: Tensor) -> Any:
        return self.model(images)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        """The head alone learns from the encoder's concepts, which were read once."""
        inputs, attributes, labels = batch
        losses = {}
        if self.stage != "head":
            scores = self.model.encoder.get_submodule("0")(inputs)
            # tanh(s) is 2 sigmoid(2 s) - 1, so this is each concept's cross-entropy.
            entropies = functional.softplus(-2 * scores * attributes) * attributes.abs()
            losses["concepts"] = self.concept_weight * entropies.mean()
            inputs = scores.tanh()
        if self.stage != "concepts":
            logits = self.model.head(inputs)
            if logits.shape[1] == 1:
                logits = functional.pad(logits, (1, 0))
            losses["label"] = functional.cross_entropy(logits, labels)
        self.log_dict({f"loss/{name}": loss for name, loss in losses.items()})
        return torch.stack(list(losses.values())).sum()

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        optimizer = torch.optim.AdamW(
            self._learners[self.stage], self.learning_rate, weight_decay=0.05
        )
        return warm_then_cool(optimizer, self.trainer)
