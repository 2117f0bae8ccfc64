import numpy as np
import pytest

from cxrflow.nets.specs import Augmentation
from cxrflow.nets.training.augmentation import UNCHANGED
from cxrflow.nets.training.batches import Examples, plan_epoch, stream

COPIES = Augmentation(keep_originals=True)


@pytest.mark.parametrize("count", range(2, 14))
def test_an_epoch_shows_every_image_once_and_none_alone(count):
    plan = plan_epoch(count, 4, None, np.random.default_rng(0))
    assert sorted(np.concatenate([batch.rows for batch in plan])) == list(range(count))
    assert all(2 <= len(batch.rows) <= 5 for batch in plan)


def test_keeping_originals_shows_each_image_as_it_is_and_changed():
    plan = plan_epoch(9, 4, COPIES, np.random.default_rng(0))
    rows = np.concatenate([batch.rows for batch in plan])
    plain = (np.concatenate([batch.changes for batch in plan]) == UNCHANGED).all(1)
    assert sorted(rows[plain]) == sorted(rows[~plain]) == list(range(9))


def test_pixels_are_read_a_batch_at_a_time_and_stay_with_their_labels():
    reads = []

    class Numbered:
        shape = (20, 8, 8)

        def __getitem__(self, rows):
            reads.append(len(rows))
            return np.broadcast_to(rows.astype(np.uint8)[:, None, None], (len(rows), 8, 8))

    plan = plan_epoch(20, 6, COPIES, np.random.default_rng(0))
    for pixels, labels in stream(Examples(Numbered(), np.arange(20)), plan, "cpu"):
        np.testing.assert_allclose(pixels[:, 4, 4], labels, atol=1e-4)
    assert len(reads) == len(plan)
    assert max(reads) <= 6
