"""A plain PyTorch training loop."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from cxrflow.nets.network import Network
from cxrflow.nets.specs import Phase, Schedule


class Loop:
    """One phase, on the timm model and layers of `network`. On a GPU it is tuned as usual:
    autocast, channels last and a fused optimiser."""

    def __init__(self, network: Network, schedule: Schedule, phase: Phase, device: str) -> None:
        self.network, self.device, self.tuned = network, device, device == "cuda"
        self.layout = torch.channels_last if self.tuned else torch.contiguous_format
        network.to(device, memory_format=self.layout).train().requires_grad_(True)  # type: ignore[call-overload]
        network.backbone.requires_grad_(phase.trains == "all")
        network.backbone.train(phase.trains == "all" and not schedule.freeze_batch_norm)
        trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.optimizer = (
            torch.optim.Adam(trained, phase.rate, fused=self.tuned)
            if schedule.optimizer == "adam"
            else torch.optim.SGD(trained, phase.rate, schedule.momentum, fused=self.tuned)
        )

    def logits(self, pixels: Tensor) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.tuned):
            images = self.network.prepare(pixels).contiguous(memory_format=self.layout)
            return self.network.output(self.network.backbone(images))

    def epoch(self, batches: Iterable[tuple[Tensor, Tensor]]) -> float:
        """Train, and return the mean loss."""
        losses = []
        for pixels, labels in batches:
            loss = F.cross_entropy(self.logits(pixels), labels)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean().item()
