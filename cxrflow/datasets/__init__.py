"""What a dataset is made of: its files, their labels and patients, copies and splits."""
