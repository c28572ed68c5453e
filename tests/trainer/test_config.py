import importlib.resources
import tomllib

import gymnasium
import pytest

from actserve_policy import InvalidInput
from actserve_trainer.catalogue import ALGORITHMS
from actserve_trainer.settings.resolving import resolve_settings
from actserve_trainer.settings.toml_files import read_toml


def from_file(tmp_path, data, **flags):
    (tmp_path / "settings.toml").write_bytes(data)
    return resolve_settings("sarsa", "CliffWalking-v1", flags, tmp_path / "settings.toml")


def test_flags_win_over_the_file_and_the_file_over_the_preset(tmp_path):
    settings = from_file(tmp_path, b"seed = 4\nepisodes = 1e3\nlearning-rate = 0.3", seed=0)
    assert (settings.seed, settings.episodes, settings.learning_rate, settings.discount) == (0, 1000, 0.3, 0.9)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_windows_reads_the_same(tmp_path, encoding):
    assert from_file(tmp_path, "# café\r\nseed = 4\r\n".encode(encoding)) == from_file(tmp_path, b"seed = 4")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"learning_rat = 0.1", "sarsa has no setting 'learning_rat'; did you mean learning_rate"),
        (b"discount = 1.5", "discount: Input should be less than or equal to 1, but it is 1.5"),
        (b"discount = nan", "discount"),
        (b"discount = 0,9", "not valid TOML.*line 1"),
        (b"learning_rate = 1\nlearning-rate = 1", "given twice"),
        ('env_kwargs = {shop = "café"}'.encode("cp1252"), "save the file as UTF-8"),
        pytest.param(b"#" * (2**20 + 1), "limit of 1 MiB", id="huge"),
        pytest.param(b"seed = " + b"[" * 10_000, "not valid TOML", id="deep"),
    ],
)
def test_a_wrong_file_is_explained(tmp_path, data, message):
    with pytest.raises(InvalidInput, match=message):
        from_file(tmp_path, data)


@pytest.mark.parametrize("algorithm", ["sarsa", "a2c"])
def test_every_preset_is_valid_and_names_a_real_environment(algorithm):
    file = importlib.resources.files("actserve_trainer") / "presets" / ALGORITHMS[algorithm].presets
    for env_id, preset in tomllib.loads(file.read_text()).items():
        assert env_id in gymnasium.registry
        assert resolve_settings(algorithm, env_id).model_fields_set == preset.keys()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a." * 2000 + "b = 1", "dotted key"),
        ("[" + "'a' . " * 100_000 + "b]", "dotted key"),
        ("x = {" + '"a".' * 2000 + "b = 1}", "dotted key"),
        ("seed = " + "9" * 5000, "300 digits"),
        ("seed = 0x" + "f" * 50_000, "300 digits"),
        ("x = " + "[" * 100 + "]" * 100, "32 levels"),
        ("x = " + "{a.b.c.d.e.f.g = " * 100 + "1" + "}" * 100, "32 levels"),
        ("x = " + "[" * 100_000, "not valid TOML"),
    ],
    ids=range(8),
)
def test_an_oversized_file_is_refused_by_its_limit(tmp_path, text, message):
    (tmp_path / "large.toml").write_text(text)
    with pytest.raises(InvalidInput, match=message):
        read_toml(tmp_path / "large.toml")


def test_dots_and_digits_in_text_and_in_lists_are_not_limited(tmp_path):
    long = "a." * 40 + "9" * 400
    (tmp_path / "fine.toml").write_text(f"# {long}\nx = '''it's {long}'''\ny = \"\\\"{long}\"\nz = {[0.5] * 40}")
    assert read_toml(tmp_path / "fine.toml") == {"x": f"it's {long}", "y": f'"{long}', "z": [0.5] * 40}


@pytest.mark.parametrize(
    ("given", "rollout_steps"),
    [({}, 128), ({"steps": 50_001}, 128), ({"steps": 50_000}, 32), ({"steps": 50_000, "rollout_steps": 64}, 64)],
)
def test_ppos_defaults_fit_a_short_run(given, rollout_steps):
    assert resolve_settings("ppo", "Pendulum-v1", given).rollout_steps == rollout_steps
