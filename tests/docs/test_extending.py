"""The changes in extending.md, made to a copy of the trainer, give a new algorithm and a new import format."""

import shutil

from actserve_policy import Store
from tests.commands import ROOT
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


def test_an_algorithm_and_an_import_format(tmp_path):
    package = shutil.copytree(ROOT / "trainer" / "actserve_trainer", tmp_path / "source" / "actserve_trainer")
    for _, diff in blocks(PAGE, "diff"):
        apply(diff, package)
    follow(blocks(PAGE), tmp_path, PYTHONPATH=str(package.parent))
    store = Store(tmp_path / "models")
    trained = store.manifest("cartpole-awr", 1)
    assert trained.score.mean_return > 100  # random play scores about 22
    assert store.load("lake").predict_batch(range(4)).actions.tolist() == [0, 1, 2, 3]
