"""The heads that a recipe can name. A new one is a file beside these, and a name in ``AnyHead``."""

from cxrflow.models.heads import dictionary, linear, softmax, svm

AnyHead = svm.SVM | dictionary.Dictionary | softmax.Softmax | linear.Linear
