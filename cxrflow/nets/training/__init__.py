"""Fine-tuning: batches, augmentation, passes, epochs and checkpoints."""
