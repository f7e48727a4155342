"""The recipes that draw decision regions and that label a photo."""

from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from timm.data import ImageNetInfo

import photo
import simplex
from torchsets import config, rewards

pytestmark = pytest.mark.slow

CONFIG = Path(__file__).parents[2] / "configs/simplex.toml"
INFO = ImageNetInfo()


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def draw(*overrides):
    simplex.main(config.settings(simplex.Settings, config.read(CONFIG, ["pixels=20", *overrides])))


def test_the_simplex_shows_every_reward_and_keeps_names_as_text():
    kinds = {rule["type"].removeprefix("rewards.") for rule in config.read(CONFIG)["rules"].values()}
    assert kinds == set(rewards.__all__) - {"Reward"}
    draw(r"classes=['a/$\nope$', 'a/<b>', 'b/=1+1']")  # As mathematics, the first would not parse.
    with Image.open("runs/simplex.png") as picture:
        assert (0, 114, 178) in {color for _, color in picture.convert("RGB").getcolors(10**6)}
    for override, message in [("classes=['a', 'b']", "three paths"), ("rules.own.k=1", "rules.own needs")]:
        with pytest.raises(ValueError, match=message):
            draw(override)


def test_regions_have_the_right_place_and_area():
    image = simplex.regions(rewards.Reject(0.5), 200)
    assert (image[0, 0], image[0, -1], image[-3, 100], image[66, 100]) == (1, 2, 4, 7)
    shares = image[~image.isnan()].long().bincount()[[1, 2, 4, 7]] / 20000
    assert shares.tolist() == pytest.approx([0.25] * 4, abs=0.01)


def write_wordnet():
    """A made-up file in WordNet's format, in which the first two classes are fish and the rest things."""
    lines = ["  1 A header.", "00000001 03 n 01 entity 0 000 | @ 5"]
    lines += [
        f"0000000{i} 03 n 01 {name} 0 001 @ 00000001 n 0000 | x" for i, name in [(2, "fish"), (3, "thing")]
    ]
    for label, (synset, name) in enumerate(zip(INFO.label_names(), photo.first_names(INFO), strict=True)):
        pointers = f"002 ~ 00000001 n 0000 @ 0000000{2 if label < 2 else 3} n 0000"
        lines.append(f"{synset[1:]} 05 n 01 {name.replace(' ', '_')} 0 {pointers} | x")
    Path("data.noun").write_text("\n".join(lines) + "\n")


@pytest.fixture
def label(monkeypatch, capsys):
    """Run the recipe with a model that has these probabilities for its first classes."""
    Image.new("P", (50, 40)).save("a.png")
    model = timm.create_model("test_resnet").requires_grad_(False)
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: model)

    def run(probs, *options):
        model.fc.weight.zero_()
        model.fc.bias.fill_(-30)[: len(probs)] = torch.tensor(probs).log()
        photo.main(photo.parser().parse_args(["a.png", "--wordnet", ".", *options]))
        return capsys.readouterr().out.strip()

    return run


def test_a_photo_backs_off_when_unsure(label):
    with pytest.raises(ValueError, match="wordnet-base.*--classes"):
        label([1])
    write_wordnet()
    assert label([0.95, 0.05]) == "a.png: tench, 95%"
    assert label([0.4, 0.5, 0.1]) == "a.png: fish, 90% (2 classes; the likeliest is goldfish, 50%)"
    assert label([0.4, 0.5, 0.1], "--boldness", "1") == "a.png: goldfish, 50%"
    assert label([0.1] * 2 + [0.1] * 6 + [0.2], "--boldness", "0").startswith("a.png: entity, 100%")
    Path("data.noun").write_text(Path("data.noun").read_text().replace("tench", "carp"))
    with pytest.raises(ValueError, match="lacks 'tench' at n01440764"):
        label([1])


def test_a_photo_with_a_class_file(label):
    paths = [f"group {index // 2}/{name}" for index, name in enumerate(INFO.label_names())]
    Path("classes.txt").write_text("\n".join(paths))
    assert label([0.5, 0.5], "--classes", "classes.txt").startswith("a.png: group 0, 100%")
    for lines, message in [(paths[::-1], "label order"), (paths[:10], "got 1000 classes")]:
        Path("classes.txt").write_text("\n".join(lines))
        with pytest.raises(ValueError, match=message):
            label([1], "--classes", "classes.txt")
