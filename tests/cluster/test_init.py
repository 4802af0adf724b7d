import pytest

from covey.node.config.schema import Config
from covey.node.deploy.common.user_code import collect
from covey.topology.roster import DeploymentKind
from support.clusters import GATED, init, write_samples


def test_init_needs_neither_the_data_nor_the_gpu_and_keeps_secrets_private(workplace):
    options = "--data ~/far/{node}.csv --device cuda:7 --transport ipc"
    assert "covey survey" in workplace(f"init run --hosts a.test,b.test:81,a.test {options}").out
    run = workplace.run()
    roster, config = run.roster().roster, run.config()
    assert [(each.name, each.address) for each in roster.members] == [
        ("0", "a.test:7600"),
        ("1", "b.test:81"),
        ("2", "a.test:7601"),
    ]
    assert roster.deployment == DeploymentKind.BY_HAND
    assert (config.data, config.device, config.transport) == ("~/far/{node}.csv", "cuda:7", "tcp")
    assert [path.stat().st_mode & 0o777 for path in (run.path / "keys").iterdir()] == [0o600] * 4


def test_the_hosts_may_stand_in_the_config_file(workplace):
    (workplace.folder / "lan.toml").write_text('hosts = ["north=a.test", "south=b.test:81"]')
    workplace("init run lan.toml")
    members = workplace.run().roster().roster.members
    assert {member.name: member.address for member in members} == {"north": "a.test:7600", "south": "b.test:81"}


def test_a_topology_file_names_the_nodes(workplace):
    (workplace.folder / "graph.txt").write_text("east west\nwest north\n")
    workplace("init run --topology graph.txt --hosts a.test,east=b.test,c.test")
    hosts = {member.name: member.address[0] for member in workplace.run().roster().roster.members}
    assert hosts == {"east": "b", "north": "a", "west": "c"}
    assert "one host for each" in workplace("init other --topology graph.txt --hosts a.test,b.test", status=2).err


def test_data_that_is_all_at_hand_settles_the_encoding(workplace):
    write_samples(workplace.folder / "0.npz", 0, (0, 1))
    write_samples(workplace.folder / "1.npz", 1, (1, 2))
    workplace("init run --hosts a.test,b.test --data {node}.npz")
    assert workplace.run().encoding()["classes"] == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ("--audit", "one machine"),
        ("--nodes 3", "lists 2"),
        ("--model absent.py:Net", "no such file"),
        ("--method nonsense", "unknown method"),
        ("--data {node}.npz", "not an .npz"),
        ("--key 9=site.key.pub", "NAME=FILE"),
        ("--key 0=site.key", "secret key"),
        ("--key 0=0.npz", "not a Covey public key"),
        ("--key 0=site.key.pub --key 1=site.key.pub", "same key"),
    ],
)
def test_a_bad_plan_leaves_no_folder(workplace, options, problem):
    workplace("keygen site.key")
    for name in "01":
        (workplace.folder / f"{name}.npz").write_text("text")
    assert problem in workplace(f"init run --hosts a.test,b.test {options}", status=2).err
    assert not workplace.run().path.exists()


def test_nothing_is_overwritten(workplace):
    roster = init(workplace, 2).roster()
    assert "already exists" in workplace("init run --hosts a.test", status=2).err
    assert workplace.run().roster() == roster
    workplace("keygen site.key")
    assert "already exists" in workplace("keygen site.key", status=2).err


def test_odd_names_stay_inside_the_folder_and_each_gets_only_its_key(workplace):
    names = ["../up", "-rf", 'it\'s "a" $(b)', "keys/operator"]
    workplace("init run --hosts", ",".join(f"{name}=a.test" for name in names), *GATED)
    workplace("pack run --out sites")
    sites = [workplace.run(path) for path in (workplace.folder / "sites").iterdir()]
    held = [[name for name in names if site.key_file(name).exists()] for site in sites]
    assert sorted(held) == [[name] for name in sorted(names)]
    for site in sites:
        assert [path.stat().st_mode & 0o777 for path in site.path.rglob("*.key")] == [0o600]
        assert site.config().task == f"{site.path}/code/task/gated_task.py:Gated"


def test_only_the_code_that_is_imported_travels(tmp_path):
    files = {
        "net.py": "import torch, blocks\ndef build():\n    from parts.head import Head",
        "blocks.py": "import net, covey",
        "parts/head.py": "from . import tail\nimport deep",
        "parts/tail.py": "",
        "deep.py": "",
    }
    for name, text in (files | dict.fromkeys(["private.py", "parts/x.npz", "torch/a.py", "covey/b.py"], "")).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    config, carried = collect(Config(model=f"{tmp_path}/net.py:build"))
    assert config.model == "code/model/net.py:build"
    assert carried == {f"code/model/{name}": text.encode() for name, text in files.items()}
