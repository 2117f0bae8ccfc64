"""RBF kernel classifiers: the exact SVM and its streaming stand-in."""
