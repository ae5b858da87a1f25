import pytest

from cct_jax._support.errors import InputError
from cct_jax.data.sources.layout import assign_sides


def sides(paths, held_out=""):
    """A letter for each path: T trained on, H held out, U unused. `a/` stands for `a/0.mp4`."""
    places = [tuple((path + "0.mp4" * path.endswith("/")).split("/")) for path in paths.split(",")]
    letters = {"train": "T", "test": "H", "unused": "U"}
    return "".join(letters[side] for side in assign_sides(places, held_out, "here"))


HELD_OUT = (
    "eval,test_set,holdout,held-out,Hold Out,dev,val_seen,Test Videos,testset,TestData,val2017,"
    "test_hard"
)


@pytest.mark.parametrize("name", HELD_OUT.split(","))
def test_the_usual_names_are_held_out_at_any_depth(name):
    assert sides(f"train/,{name}/") == sides(f"a/b/Training_01/c/,a/b/{name}/c/") == "TH"


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("train.npz,test.npz", "TH"),
        ("train_1.mp4,train_2.mp4,val_1.mp4", "TTH"),
        ("train/,test.npz", "TH"),
        ("ucf_train/,ucf_test/", "TH"),
        ("train_easy/,test_hard/", "TH"),
        ("train/,val/,test/", "THH"),
        ("train/,test/,preview.mp4", "THT"),
        ("a.mp4,more/,test/", "TTH"),
        ("train/test/,test/train/", "TH"),
        ("training_data/train/,training_data/test/", "TH"),
        ("test_set/train/,test_set/test_set/", "TH"),
        ("train_test_split/train/,train_test_split/val/", "TH"),
        ("train/a/,train/b/", "TT"),
        ("trains/,contest/,latest/,valley/,device/", "TTTTT"),
        ("train_station/,beach/", "TT"),
        ("test.mp4,holiday.mp4", "TT"),
        ("train1.mp4,driving test.mp4,car.mp4", "TTT"),
    ],
)
def test_a_clear_layout_is_followed(paths, expected):
    assert sides(paths) == expected


@pytest.mark.parametrize(
    "paths",
    [
        "train/,unseen/",
        "train/,test/,extra/",
        "a/train/,a/night/,b/test/",
        "train/,loose.mp4",
        "test/",
        "val/,test/",
        "clips/,eval/",
        "gameplay/,gameplay_test/",
        "day1/,day2/,final_test/",
        "seen/,unseen/",
        "train.npz,test.npz,other.npz",
    ],
)
def test_an_unclear_layout_asks_and_takes_the_answer(paths):
    with pytest.raises(InputError, match=r"unclear what is held out.*data\.held_out"):
        sides(paths)
    assert set(sides(paths, "by_hash")) == {"T"}


def test_the_setting_names_folders_files_paths_or_patterns():
    assert sides("train/,val/,test/,extra/", "test/") == "TUHT"
    assert sides("a/x/,b/x/,c.mp4,d [1].mp4,night_2/", "b/x, c,d [1].mp4,night_*") == "THHHH"
    with pytest.raises(InputError, match="'tset', but here has no such"):
        sides("train/,test/", "tset")
    with pytest.raises(InputError, match="nothing in here to train on"):
        sides("val/,test/", "test")
