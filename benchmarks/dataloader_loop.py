"""The peer: Pillow, a DataLoader with a worker for each core, and eager fp32 in batches of 32."""

import os
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import functional


class Radiographs(Dataset):
    def __init__(self, folder: Path, config: dict) -> None:
        self.paths, self.config = sorted(folder.glob("*.png")), config

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        image = Image.open(self.paths[index]).convert("L").resize((224, 224), Image.BICUBIC)
        pixels = functional.to_tensor(image).expand(3, -1, -1)
        return functional.normalize(pixels, self.config["mean"], self.config["std"])


if __name__ == "__main__":
    model = timm.create_model("resnet50.tv_in1k", pretrained=True, num_classes=0).eval()
    images = Radiographs(Path(sys.argv[1]), model.pretrained_cfg)
    loader = DataLoader(images, batch_size=32, num_workers=len(os.sched_getaffinity(0)))
    with torch.inference_mode():
        np.save(sys.argv[2], torch.cat([model(batch) for batch in loader]).numpy())
