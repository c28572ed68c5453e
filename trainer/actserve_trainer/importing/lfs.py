"""A clone without git-lfs has a few lines of text in place of each large file."""

from pathlib import Path

from actserve_policy.errors import InvalidInput

_START = b"version https://git-lfs.github.com/spec/"


def refuse_lfs_pointer(path: Path) -> None:
    if not path.is_file():
        return
    with path.open("rb") as file:
        if file.read(len(_START)) == _START:
            raise InvalidInput(
                f"{path} is a Git LFS pointer, not the file that it stands for: install git-lfs, and run"
                " 'git lfs pull' in its repository"
            )
