import pytest

from covey.errors import InputError
from covey.node.daemon.addresses import listening_endpoint
from covey.node.deploy.common.hosts import parse_hosts
from covey.node.storage.run_folder import RunFolder
from covey.topology.roster import Member
from support.clusters import stand_in_for_ssh


@pytest.fixture(autouse=True)
def ssh(tmp_path, monkeypatch):
    monkeypatch.setenv("COVEY_SSH", stand_in_for_ssh(tmp_path)[0])


@pytest.mark.parametrize(
    ("text", "name", "address", "login"),
    [
        ("Box-1.example", None, "box-1.example:7600", "Box-1.example"),
        ("me@box:81", None, "box:81", "me@box"),
        ("me@corp.example@box", None, "box:7600", "me@corp.example@box"),
        (" it's a=b = box ", "it's a=b", "box:7600", "box"),
        ("2001:DB8:0::1", None, "[2001:db8::1]:7600", "2001:DB8:0::1"),
        ("me@[2001:db8::1]:81", None, "[2001:db8::1]:81", "me@2001:db8::1"),
        ("localhost", None, "127.0.0.1:7600", "localhost"),
        ("alias:81", None, "127.0.0.9:81", "alias"),
        ("a=192.0.2.1 via me@alias", "a", "192.0.2.1:7600", "me@alias"),
    ],
)
def test_each_way_to_write_a_host(text, name, address, login):
    (host,) = parse_hosts(text)
    assert (host.name, str(host.address), host.login) == (name, address, login)


def test_nodes_on_one_host_get_their_own_ports():
    assert [str(host.address) for host in parse_hosts("a, b,a\r\nA:7601,\n")] == [
        "a:7600",
        "b:7600",
        "a:7602",
        "a:7601",
    ]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("127.0.0.1,box", "loopback"),
        ("box,localhost:81", "loopback"),
        ("[::1],192.0.2.1", "loopback"),
        ("127.1,box", "loopback"),
        ("::ffff:127.0.0.1,box", "loopback"),
        ("alias,box", "loopback"),
        ("0.0.0.0:81,box", "--bind"),
        ("[::]:81", "--bind"),
        ("*:81", "--bind"),
        ("box:81,BOX:81", "its own port"),
        ("box:0", "1 to 65535"),
        ("box:70000", "1 to 65535"),
        ("box:http", "not a host"),
        ("tcp://box:81", "not a host"),
        ("a;b", "not a host"),
        ("a b", "not a host"),
        ("$(id)", "not a host"),
        ("-v", "not a host"),
        ("-v@box", "dash"),
        ("box via -v", "dash"),
        (" , ", "no host"),
    ],
)
def test_hosts_that_could_not_work_are_refused(text, problem):
    with pytest.raises(InputError, match=problem):
        parse_hosts(text)


@pytest.mark.parametrize(
    ("advertised", "bind", "listens"),
    [
        ("127.0.0.1:81", None, "127.0.0.1:81"),
        ("box:81", None, "*:81"),
        ("192.0.2.1:81", None, "*:81"),
        ("box:81", "127.0.0.2", "127.0.0.2:81"),
        ("box:81", "[::]:82", "[::]:82"),
    ],
)
def test_where_a_node_listens_is_apart_from_what_it_advertises(tmp_path, advertised, bind, listens):
    assert listening_endpoint(RunFolder(tmp_path), Member("0", "", advertised), bind) == f"tcp://{listens}"
