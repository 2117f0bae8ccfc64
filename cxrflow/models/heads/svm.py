"""The ``svm`` head."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from cxrflow.models.heads.head import Head


class SVM(Head):
    """An RBF support vector machine, with C searched on the training part."""

    kind: Literal["svm"]
    C: tuple[PositiveFloat, ...] = Field((1.0, 3.0, 10.0, 30.0), min_length=1)
    gamma: PositiveFloat | None = None
    """By default, `gamma_per_dimension` divided by the length of a feature vector."""
    gamma_per_dimension: PositiveFloat = 0.25
    standardize: bool = True
    streaming_above: PositiveInt = 20_000
    """With more training images than this, a streaming approximation replaces the exact SVM."""

    def estimator(self, device: str, seed: int = 0, balanced: bool = False) -> Any:
        from cxrflow.heads import KernelSVM

        return KernelSVM(**self.settings(), seed=seed, balanced=balanced)
