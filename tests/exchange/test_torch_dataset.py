import pytest
import torch
from torch.utils.data import DataLoader

import cxrflow


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_give_each_image_once_with_its_own_rows(four, start):
    names = [f"{level}.png" for level in range(4)]
    four.import_features("theirs", {"path": names, "vector": torch.arange(4.0)[:, None]})
    data = four.torch_dataset("four", columns=["pixels", "theirs", "findings"], size=32)
    assert data.findings == ("Mass", "Nodule")
    workers = {"num_workers": 2 if start == "fork" else 1, "multiprocessing_context": start}
    found = {}
    for batch in DataLoader(data, batch_size=2, shuffle=True, **workers):
        assert batch["pixels"].shape == (2, 32, 32)
        assert batch["pixels"][:, 0, 0].tolist() == batch["theirs"][:, 0].tolist()
        found |= zip(batch["pixels"][:, 0, 0].tolist(), batch["findings"].tolist(), strict=True)
    assert found == {0: [1, 0], 1: [1, 1], 2: [0, 0], 3: [0, 1]}


@pytest.mark.slow
def test_a_condition_and_the_labels_choose_the_images(four):
    def pair(item):
        return int(item["pixels"][0, 0]), int(item["label"])

    where = "path not like '%/2.png'"
    data = four.torch_dataset("four", columns=["pixels", "label"], where=where, transform=pair)
    assert {level: data.classes[label] for level, label in data} == {0: "Mass", 3: "Nodule"}
    with pytest.raises(cxrflow.CxrflowError, match="no column 'pixel'"):
        four.torch_dataset("four", columns="pixel")
