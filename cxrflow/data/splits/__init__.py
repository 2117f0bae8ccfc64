"""Which images a model may train on, and on which side of a split each falls."""
