"""Write this release's store fixture: a small store that uses every kind of table and artifact.

The network has made-up weights and the images are phantoms, so the archive holds nothing fetched.
The store records paths and a host name, so give it neutral ones:

    unshare --uts sh -c 'hostname example && python tests/store/released/make_store.py'
"""

import json
import shutil
import tarfile
from pathlib import Path

import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import cxrflow
from cxrflow.data.phantoms import draw_phantom
from cxrflow.store.schemas import FORMAT_VERSION

WORK = Path("/tmp/cxrflow-fixture")
RECIPE = """
validation_size = 0.4
schedules.one = { phases = [{ epochs = 1, trains = "head" }] }
members.atoms = { network = "net", head = { kind = "dictionary", sparsity = 2 } }
members.softmax = { network = "net", head = { kind = "softmax" } }

[networks.net]
backbone = "test_resnet"
weights = "w.safetensors"
size = 64
schedule = "one"

[members.words]
network = "net"
features = { kind = "map", stride = 8 }
encoder = { kind = "codebook", scales = [1], words = 4 }
head = { kind = "svm" }
"""

(WORK / "images").mkdir(parents=True)
rows = ["file,label,patient,site", "absent.png,normal,99,A"]
for number in range(22):
    finding = ("normal", "effusion")[number % 2]
    picture = Image.fromarray(draw_phantom(number, 0, finding)).resize((48, 48))
    picture.save(WORK / "images" / f"{number}.png")
    rows.append(f"{number}.png,{finding},{number:03},{'AB'[number % 3 > 0]}")
picture.save(WORK / "images" / "copy.bmp")
(WORK / "images" / "empty.png").touch()
(WORK / "labels.csv").write_text("\n".join(rows))
(WORK / "recipe.toml").write_text(RECIPE)

torch.manual_seed(0)
state = timm.create_model("test_resnet", zero_init_last=False).state_dict()
# Two values a layer compress to almost nothing.
save_file(
    {k: v.sign() * v.std() if v.ndim > 1 else v for k, v in state.items()}, WORK / "w.safetensors"
)

ws = cxrflow.open(WORK / "store")
job = {"precision": "fp32", "pixels": False}
ws.run(WORK / "images", recipe=WORK / "recipe.toml", name="m", labels=WORK / "labels.csv", **job)
ws.threshold("m", label="effusion", sensitivity=0.5, **job)
ws.extract(
    WORK / "images" / "1.png", backbone=f"test_resnet={WORK / 'w.safetensors'}", precision="fp32"
)
ws.forget(patient="000", yes=True)
ws.evaluate("m@1", audit=False)
ws.export("m@2", WORK / "m.cxr")

views = ws.query("show tables")["name"].to_pylist()
expected = {view: ws.query(f"from {view} order by all").to_pylist() for view in views}
text = json.dumps(expected, default=str).replace(ws.store.root, "STORE")
(WORK / "views.json").write_text(text)
with tarfile.open(Path(__file__).with_name(f"format-{FORMAT_VERSION}.tar.xz"), "w:xz") as archive:
    for name in ("images", "store", "m.cxr", "views.json"):
        archive.add(WORK / name, name)
shutil.rmtree(WORK)
