import re
from pathlib import Path

import pytest

from covey.errors import InputError
from covey.node.config.file import dump_config, load_config, parse_assignments
from covey.node.config.node_names import first_graph
from covey.node.config.schema import OPTIONS, SECTIONS, Config
from covey.node.learning.preparation import check_settings

CLEAN = 'rounds = 7\nbatch_size = 8\nmode = "leader"\n[leader]\ncount = 2\n[murmura]\nself_weight = 0.6\n'


def load(tmp_path, text, *assignments):
    (tmp_path / "run.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config(tmp_path / "run.toml", parse_assignments(assignments))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.upper().replace("BATCH_SIZE", "Batch-Size"),
        'rounds = "7"\nbatch_size = 8.0\nmode = "Leader"\nleader.count = 2\nmurmura = { self_weight = 0.6 }',
    ],
)
def test_a_file_as_people_write_it_reads_as_the_clean_one(tmp_path, text):
    assert check_settings(load(tmp_path, text)) == check_settings(load(tmp_path, CLEAN))


def test_the_command_line_wins_key_by_key(tmp_path):
    config = load(tmp_path, CLEAN, "rounds=9", "leader.quorum=2", "murmura.preset=paper", "label=2024")
    assert (config.rounds, config.batch_size, config.leader.count, config.leader.quorum) == (9, 8, 2, 2)
    assert config.tables == {"murmura": {"self_weight": 0.6, "preset": "paper"}}
    assert config.label == "2024"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 1\nronds = 3", "run.toml:2: ronds: unknown setting; did you mean rounds?"),
        ("[leader]\n\nquorom = 3", "run.toml:3: leader.quorom: unknown setting; did you mean quorum?"),
        ("[leader]\nrounds = 3", "run.toml:2: leader.rounds: unknown setting; it belongs above the first [table]"),
        ("timeout = 3", "run.toml:1: timeout: unknown setting; did you mean network.timeout?"),
        ("[network.deep]\nx = 1", "run.toml:1: network.deep: unknown setting"),
        ("rounds = 0", "run.toml:1: rounds: should be greater than or equal to 1, not 0"),
        ("rounds = true", "rounds: should be a number, not True"),
        ("lr = nan", "lr: should be a finite number"),
        ("lr = 0,1", "line 1, column 7"),
        ("method = fedavg", '"quotes" round text'),
        ('device = "gpu"', "device: should be cpu, cuda or cuda:N"),
        ('[method]\nname = "fedavg"', "run.toml:1: method: should be a valid string"),
        ("[leader]\ncount = 2\nfraction = 0.5", "give fraction or count, not both"),
        ("lr = 1\nLR = 2", "lr is set twice"),
        ("format = 3", "it has format 3, and this Covey reads format 2"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("a" + ".a" * 5000 + " = 1", "nested"),
        ("rounds = 3".encode("utf-16"), "save it as UTF-8"),
        ("#" * 2_000_000, "which no config is"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_names_the_place_and_the_fix(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(tmp_path, text)


def test_paths_in_a_file_are_relative_to_the_file(tmp_path):
    for name in ("net.py", "0.npz", "graph.txt", "har.zip", "ring"):
        (tmp_path / name).touch()
    config = load(tmp_path, 'model = "net.py:Net"\ndata = "{node}.npz"\ntopology = "graph.txt"')
    assert (config.model, config.data) == (f"{tmp_path}/net.py:Net", f"{tmp_path}/{{node}}.npz")
    assert config.topology == f"{tmp_path}/graph.txt"
    config = load(tmp_path, 'data = "uci-har:har.zip"\ntopology = "ring"')
    assert (config.data, config.topology) == (f"uci-har:{tmp_path}/har.zip", "ring")


def test_a_dumped_config_reads_back_equal(tmp_path):
    config = load(tmp_path, CLEAN, "leader.voters=[0, 1]", 'label=a "b"\n')
    assert load(tmp_path, dump_config(config)).model_dump() == config.model_dump()


def test_a_plugins_defaults_yield_to_the_users_settings(tmp_path):
    config = load(tmp_path, "lr = 0.1\n[optimiser]\nweight_decay = 0.5")
    config = config.with_defaults({"lr": 0.001, "epochs": 9, "optimiser.name": "adam"})
    assert (config.lr, config.epochs, config.optimiser.name, config.optimiser.weight_decay) == (0.1, 9, "adam", 0.5)


def test_nodes_are_named_after_what_the_data_pattern_matches(tmp_path):
    for name in ("oslo", "lima"):
        (tmp_path / name).mkdir()
    (tmp_path / "Thumbs.db").touch()
    assert first_graph(Config(data=f"{tmp_path}/{{node}}")).names == ("lima", "oslo")
    assert first_graph(Config(data=f"{tmp_path}/{{node}}", nodes=2)).names == ("lima", "oslo")
    assert first_graph(Config(data=f"{tmp_path}/{{node}}", nodes=3)).names == ("0", "1", "2")


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447]),
        ({"schedule": "step", "step_rounds": 2}, [1, 1, 0.5, 0.5]),
    ],
)
def test_the_rate_follows_its_schedule(settings, factors):
    optimiser = Config.parse({"optimiser": settings}).optimiser
    assert [optimiser.rate_factor(round, 4) for round in (1, 2, 3, 4)] == pytest.approx(factors, abs=1e-6)


def test_the_reference_page_gives_every_setting_with_its_default():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    defaults = Config().model_dump(mode="json")
    flat = {key: defaults[key] for key in OPTIONS}
    flat |= {f"{section}.{key}": value for section in SECTIONS for key, value in defaults[section].items()}
    listed = dict(re.findall(r"^\| `([a-z_.]+)` \| (\S*) ?\|", page, re.MULTILINE))
    assert listed == {key: "" if value in (None, []) else f"`{value}`".lower() for key, value in flat.items()}
