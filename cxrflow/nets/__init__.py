"""Backbones, the learned stem, fine-tuning and inference: arrays and bytes in and out."""
