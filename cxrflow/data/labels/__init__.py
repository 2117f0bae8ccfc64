"""What folders, tables and lists say of each image: findings, patient and part."""
