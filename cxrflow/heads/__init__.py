"""Classifiers and encoders on arrays of features, as scikit-learn estimators.

Names load on first use, so importing this package brings in neither scikit-learn nor torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cxrflow.heads.coding.bag_of_words import BagOfWords as BagOfWords
    from cxrflow.heads.coding.dictionary import Codes as Codes
    from cxrflow.heads.coding.dictionary import DictionaryClassifier as DictionaryClassifier
    from cxrflow.heads.coding.pursuit import omp as omp
    from cxrflow.heads.folds import HeldOut as HeldOut
    from cxrflow.heads.kernels.streaming import (
        StreamingKernelClassifier as StreamingKernelClassifier,
    )
    from cxrflow.heads.kernels.svm import KernelSVM as KernelSVM

_MODULES = {
    "BagOfWords": "coding.bag_of_words",
    "Codes": "coding.dictionary",
    "DictionaryClassifier": "coding.dictionary",
    "HeldOut": "folds",
    "KernelSVM": "kernels.svm",
    "StreamingKernelClassifier": "kernels.streaming",
    "omp": "coding.pursuit",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
