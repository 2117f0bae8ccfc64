"""Datasets: their files, labels, patients, copies and splits."""
