"""Which checkpoint `resume=True` goes on from."""

import io
import json
import signal
import zipfile

import numpy as np
import pytest

from actserve_policy import ActserveError, InvalidInput
from actserve_trainer import Interrupted, train
from actserve_trainer.run.checkpoints import FILE
from tests.commands import actserve

LAKE = "sarsa", "FrozenLake-v1"
QUICK = {"episodes": 400, "evaluations": 4, "eval_episodes": 5, "score_episodes": 5, "engine": "gymnasium"}


def interrupted(models, **settings):
    """The run's folder."""
    with pytest.raises(Interrupted) as caught:
        train(*LAKE, models=models, on_progress=lambda _: signal.raise_signal(signal.SIGINT), **QUICK, **settings)
    return caught.value.published.run_folder


def rewrite(folder, change):
    with zipfile.ZipFile(folder / FILE) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(folder / FILE, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def rewrite_header(folder, change):
    def in_header(members):
        header = json.loads(np.load(io.BytesIO(members["header.npy"])).tobytes())
        change(header)
        np.save(file := io.BytesIO(), np.frombuffer(json.dumps(header).encode(), np.uint8))
        members["header.npy"] = file.getvalue()

    rewrite(folder, in_header)


def test_a_run_keeps_its_settings_when_a_later_release_has_others(tmp_path):
    def as_if_from_an_earlier_release(header):
        header["chosen"].remove("discount")  # 0.5 was the default
        del header["settings"]["keep"]
        header["settings"]["since_removed"] = 1

    folder = interrupted(tmp_path, discount=0.5)
    with pytest.raises(InvalidInput, match=r"discount was 0\.5, and is"):
        train(*LAKE, models=tmp_path, resume=True, **QUICK)
    rewrite_header(folder, as_if_from_an_earlier_release)
    with pytest.raises(InvalidInput, match=r"discount was 0\.5, and is 0\.9"):
        train(*LAKE, models=tmp_path, resume=True, discount=0.9, **QUICK)
    resumed = train(*LAKE, models=tmp_path, resume=True, **QUICK)
    assert resumed.run_folder == folder
    assert resumed.bundle.files == train(*LAKE, models=tmp_path, discount=0.5, **QUICK).bundle.files


def test_a_checkpoint_belongs_to_one_process_at_a_time(tmp_path):
    folder = interrupted(tmp_path)
    refusals = []
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in QUICK.items()]

    def meanwhile(_):
        if not refusals:
            refusals.append(actserve("train", *LAKE, *flags, "--models", tmp_path, "--resume", status=1).stderr)
            assert train(*LAKE, models=tmp_path, resume=True, seed=5, **QUICK).run_folder != folder

    assert train(*LAKE, models=tmp_path, resume=True, on_progress=meanwhile, **QUICK).version == 3
    assert f"another process is working in {folder}" in refusals[0]


def test_another_jobs_damaged_checkpoint_is_passed_over(tmp_path):
    ours = interrupted(tmp_path)
    (theirs := ours.with_name("99990101-000000-0000")).mkdir()
    (theirs / FILE).write_bytes((ours / FILE).read_bytes()[:200])
    assert train(*LAKE, models=tmp_path, resume=True, **QUICK).run_folder == ours
    with pytest.raises(ActserveError, match=f"{theirs / FILE} is damaged"):  # now it may be the one that is meant
        train(*LAKE, models=tmp_path, resume=True, **QUICK)


def claim_32_gigabytes(members):
    header = {"descr": "<f8", "fortran_order": False, "shape": (4 * 10**9,)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    members["run/steps.npy"] = file.getvalue()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: rewrite(folder, claim_32_gigabytes), "claims more bytes than it has"),
        (lambda folder: rewrite(folder, lambda members: members.pop("run/steps.npy")), "it lacks 'steps'"),
        (lambda folder: rewrite_header(folder, lambda header: header.update(format=99)), "upgrade to resume it"),
    ],
)
def test_a_checkpoint_that_cannot_be_resumed_says_why_and_stays(tmp_path, damage, cause):
    damage(folder := interrupted(tmp_path))
    with pytest.raises(ActserveError, match=cause):
        train(*LAKE, models=tmp_path, resume=True, **QUICK)
    assert (folder / FILE).exists()
