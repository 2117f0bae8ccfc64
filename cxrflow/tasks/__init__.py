"""What is learned from an image's findings: targets, loss, calibration, decision and metrics."""
