"""What the training recipe leaves in a folder."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors import safe_open

from torchsets import config, rewards
from torchsets._core.devices import named_device
from torchsets.classifier import SetClassifier
from torchsets.data import Outputs
from torchsets.data._pretrained import pretrained
from torchsets.recipes._splits import Data, Splits


class Run:
    """The `folder` of a run. Each method gives the outputs on its held-out images, and on its test images.

    Examples:
        >>> for name in ("heldout.npz", "test.npz"):
        ...     ts.Outputs(logits=[[2.0, 0.0]], labels=[0]).save(name)
        >>> heldout, test = ts.recipes.Run(".").stored_outputs()
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)

    def stored_outputs(
        self, heldout: str | os.PathLike[str] | None = None, test: str | os.PathLike[str] | None = None
    ) -> tuple[Outputs, Outputs]:
        """From the run's own files, or from these."""
        paths = Path(heldout or self.folder / "heldout.npz"), Path(test or self.folder / "test.npz")
        for path in paths:
            if not path.is_file():
                raise ValueError(
                    f"{path} does not exist; run the training recipe first, or set heldout and test"
                )
        if paths[0].samefile(paths[1]):
            raise ValueError("heldout and test are one file; measure on rows that set no threshold")
        return Outputs.load(paths[0]), Outputs.load(paths[1])

    def model_outputs(
        self, device: str = "auto", views: list[Any] | None = None, layers: list[str] | None = None
    ) -> tuple[Outputs, Outputs]:
        """From the saved model. The features are those of `layers`, or else of its last layer."""
        path = self.folder / "model.safetensors"
        with safe_open(path, "pt") as file:
            record = file.metadata()
        trained = json.loads(record["settings"])
        data, model = config.settings(Data, trained["data"]), trained["model"]
        network = pretrained(f"{model['library']}:{model['name']}", checkpoint=path, size=data.size)
        splits = Splits(data, network, trained["seed"])
        if splits.digest != record["splits"]:
            raise ValueError(
                f"the images in {data.root} have changed since training, so the held-out ones are unknown; "
                "use source = 'outputs', or train again"
            )
        vars(network).update(classes=splits.classes, synonyms=[])
        network.to(named_device(device))
        runner = SetClassifier(network, rewards.TopK(1), features=layers or model["layer"], views=views)
        return runner.collect(splits.loader(splits.heldout)), runner.collect(splits.loader(splits.test))
