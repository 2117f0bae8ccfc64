"""Classifiers and encoders on arrays of features, as scikit-learn estimators.

Names load on first use, so importing this package brings in neither scikit-learn nor torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cxrflow.heads.bag_of_words import BagOfWords
    from cxrflow.heads.dictionary import Codes, DictionaryClassifier
    from cxrflow.heads.folds import HeldOut
    from cxrflow.heads.pursuit import omp
    from cxrflow.heads.streaming import StreamingKernelClassifier
    from cxrflow.heads.svm import KernelSVM

__all__ = [
    "BagOfWords",
    "Codes",
    "DictionaryClassifier",
    "HeldOut",
    "KernelSVM",
    "StreamingKernelClassifier",
    "omp",
]

_MODULES = {
    "BagOfWords": "bag_of_words",
    "Codes": "dictionary",
    "DictionaryClassifier": "dictionary",
    "HeldOut": "folds",
    "KernelSVM": "svm",
    "StreamingKernelClassifier": "streaming",
    "omp": "pursuit",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
