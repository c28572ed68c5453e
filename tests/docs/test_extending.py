"""The changes in extending.md, made to a copy of the trainer, give a new algorithm and a new import format."""

import os
import shutil

import pytest

from actserve_policy import Store
from tests.commands import ROOT, actserve_process
from tests.docs.pages import blocks, follow

PAGE = "docs/extending.md"


def apply(diff, package):
    """The last line of a diff may end in "...", for a line that goes on."""
    header, *lines = diff.splitlines(keepends=True)
    file = package / header.removeprefix("--- ").strip()
    old, new = ("".join(line[1:] for line in lines if line[0] != sign).removesuffix("...\n") for sign in "+-")
    text = file.read_text() if old else ""
    assert text.count(old) == 1, f"{PAGE} no longer fits {file.name}:\n{old}"
    file.write_text(text.replace(old, new))


def changed_trainer(tmp_path):
    package = shutil.copytree(ROOT / "trainer" / "actserve_trainer", tmp_path / "source" / "actserve_trainer")
    for _, diff in blocks(PAGE, "diff"):
        apply(diff, package)
    return os.pathsep.join(filter(None, [str(package.parent), os.environ.get("PYTHONPATH")]))


def test_the_changes_fit_and_give_a_command(tmp_path):
    assert (
        "awr" in actserve_process("train", "--help", cwd=tmp_path, env={"PYTHONPATH": changed_trainer(tmp_path)}).stdout
    )


@pytest.mark.slow
def test_an_algorithm_and_an_import_format(tmp_path):
    follow(blocks(PAGE), tmp_path, PYTHONPATH=changed_trainer(tmp_path))
    store = Store(tmp_path / "models")
    trained = store.manifest("cartpole-awr", 1)
    assert trained.score.mean_return > 100  # random play scores about 22
    assert store.load("lake").predict_batch(range(4)).actions.tolist() == [0, 1, 2, 3]
