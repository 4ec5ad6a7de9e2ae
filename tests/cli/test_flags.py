import re

import pytest

from bcn_keras.cli import flags
from bcn_keras.cli.reference import COMMANDS
from bcn_keras.common.errors import UserError
from bcn_keras.common.options import as_flags
from bcn_keras.training.recipe.options import TrainOptions
from tests.helpers import python


def parse(*arguments):
    given = flags.parse(TrainOptions, arguments)
    TrainOptions.of(given)
    return given


def test_flagfiles_include_others_relative_to_themselves(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "base.flags").write_text("\ufeff# A note\r\n--seed=1\r\n\r\n--gaspp\r\n--data=a b")
    (tmp_path / "sub/top.flags").write_text("--flagfile=../base.flags\n  --seed = 2\n--epochs 3\n")
    given = parse("--flagfile", str(tmp_path / "sub/top.flags"), "--nogaspp")
    assert given == {"seed": 2, "gaspp": False, "data": "a b", "epochs": 3}
    (tmp_path / "base.flags").write_text("--flagfile=sub/top.flags")
    with pytest.raises(UserError, match="includes itself"):
        parse(f"--flagfile={tmp_path}/base.flags")


def test_every_setting_survives_being_written_as_a_flag():
    options = TrainOptions.of(
        {"weights": "none", "regularizer": "bcn", "bcn_learnable": False, "head": "fused"}
    )
    assert TrainOptions.of(parse(*as_flags(options.values()))) == options


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--head=lrpb", "Did you mean lrbp"),
        ("--epoch=3", "Did you mean --epochs"),
        ("--epochs=many", "--epochs=many"),
        ("--epochs=-1", "0 or more"),
        ("--learning_rate=nan", "out of range"),
        ("--head=lrbp --rank=3", "even"),
        ("--group_thresholds=10", "two counts"),
        ("--flagfile=nowhere", "does not exist"),
        ("photos", "not a flag"),
    ],
)
def test_bad_flags(argument, message):
    with pytest.raises(UserError, match=message):
        parse(*argument.split())


@pytest.mark.parametrize("argument", ["--head=lrpb", "--data=nowhere"])
def test_a_mistake_ends_in_one_line_and_a_failing_status(tmp_path, argument):
    result = python("-m", "bcn_keras.train", "--workdir=run", argument, check=False, cwd=tmp_path)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.startswith(f"Error: {argument}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_its_own_flags_without_loading_tensorflow(command):
    result = python("-X", "importtime", "-m", f"bcn_keras.{command}", "--help")
    own = COMMANDS[command].flags().keys()
    assert set(re.findall(r"^  --(\w+)", result.stdout, re.MULTILINE)) == own
    assert "tensorflow" not in result.stderr
