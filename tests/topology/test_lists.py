import networkx as nx
import pytest

from covey.errors import InputError
from covey.topology.load import load_graph
from covey.topology.show import describe

SQUARE = [("0", "1"), ("0", "3"), ("1", "2"), ("2", "3")]
CITIES = [("Cape Town", "New York"), ("Cape Town", "São Paulo")]


@pytest.fixture
def read(tmp_path):
    def read(text, name="graph.txt"):
        (tmp_path / name).write_bytes(text.encode())
        return load_graph(str(tmp_path / name), None, 0)

    return read


@pytest.mark.parametrize("separator", [" ", "   ", "\t", ",", ", ", ";", " ; ", "|"])
@pytest.mark.parametrize("header", [None, ("source", "target", "weight"), ("From Node", "TO_ID", "Cost")])
@pytest.mark.parametrize("weight", [None, "1", "0.5", "70"])
def test_an_edge_list_reads_alike_with_any_separator_header_or_weight(read, separator, header, weight):
    ring = [("0", "1"), ("1", "2"), ("2", "3"), ("3", "0")]
    rows = [[f'"{cell}"' for cell in header]] if header else []
    rows += [[*edge, weight] if weight else edge for edge in ring]
    assert read("\n".join(separator.join(row) for row in rows)).edges == SQUARE


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff0 1\r\n1 2\r\n\r\n2 3\r\n3 0\r\n",
        "0 1\r1 2\r2 3\r3 0",
        "# a square\n0 1 # uplink\n  1\t2 #slow\n// spare\n2 3\n3 0\n#0 2\n",
        "0 1\n1 0\n1 1\n1 2\n2 3\n3 0\n0 1\n",
        "A ring of 4 sites\n0 1\n1 2\n2 3\n3 0\n",
        "Links from site to site\n0 1\n1 2\n2 3\n3 0\n",
        "Links from site to site\n0 1 0.5\n1 2 0.5\n2 3 0.5\n3 0 0.5\n",
        "Our sites,,\n,,\nSource,Target,\n0,1,\n1,2,\n,,\n2,3,\n3,0,\n",
        "sep=;\nvon;nach\n0;1\n1;2\n2;3\n3;0\n",
        "u v w\n0 1 2\n1 2 3\n2 3 1\n3 0 2\n",
        "# source target weight\n0 1 2\n1 2 3\n2 3 1\n3 0 2\n",
        "0 1 0,5\n1 2 0,5\n2 3 1\n3 0 1,5\n",
        "0;1;0,5\n1;2;0,5\n2;3;\n3;0;1,5\n",
        ",target,kind,source\n0,1,wifi,0\n1,2,,1\n2,3,wifi,2\n3,0,cable,3\n",
        "source\ttarget\tlabel\tweight\n0\t1\t\t2\n1\t2\t7\t2\n2\t3\t\t2\n3\t0\t8\t2\n",
        "source\tport\ttarget\n0\t\t1\n1\t80\t2\n2\t\t3\n3\t80\t0\n",
        "0.0,1.0,0.5\n1.0,2.0,1.0\n2.0,3.0,0.5\n3.0,0.0,2.0\n",
        "0.00e+00 1.00e+00\n1 2.0\n2 3\n3 0\n",
        ",0,1\n,1,2\n,2,3\n,3,0\n",
        '"","V1","V2"\n"1",0,1\n"2",1,2\n"3",2,3\n"4",3,0\n',
        '"V1" "V2"\n"1" 1 2\n"2" 3 0\n"3" 0 1\n"4" 2 3\n',
        ",0,1\n0,1,2\n1,3,0\n2,0,1\n3,2,3\n",
        "0,1,{'weight': 2}\n1,2,{}\n2,3,{'weight': 2}\n3,0,{'kind': 'a', 'weight': 2}\n",
        "Sites, links, costs\nsource target weight\n0 1 0,5\n1 2 0,5\n2 3 0,5\n3 0 0,5\n",
        "0 -- 1\n1 -- 2\n2 -- 3\n3 -- 0\n",
        "0 1 {}\n1 2 {'weight': 0.5, 'kind': 'wifi'}\n2 3 {}\n3 0 {}\n",
        "0 1 3\n1 0 2\n2 1 3\n3 2 0\n",
        "0 1 3\n1 2\n2 3\n3\n",
        "0: 1 3\n1: 2\n2: 3\n3:\n",
        "Our sites\n0: 1, 3\n1: 2\n2: 3\n",
        "node,neighbours\n0,1,3\n2,1,3\n",
    ],
)
def test_a_list_as_people_write_it_gives_the_graph_they_mean(read, text):
    assert read(text).edges == SQUARE


@pytest.mark.parametrize(
    "text",
    [
        "New York,Cape Town\nCape Town,São Paulo\n",
        "New York\tCape Town\nCape Town\t\tSão Paulo\n",
        '"New York" \'Cape Town\' 3\n“Cape Town” "São Paulo" 4\n',
        "Our three offices\nNew York;Cape Town\nCape Town;São Paulo\n",
        'Our three offices\n\n"New York" "Cape Town"\n"Cape Town" "São Paulo"\n',
        "office,partner,weight\nNew York,Cape Town,2\nCape Town,São Paulo,3\n",
        "New York: Cape Town\nSão Paulo: Cape Town\n",
        "Cape Town: New York, São Paulo\n",
        "Our offices, spring\nCape Town: New York, São Paulo\nNew York:\n",
        "Cape Town,New York,São Paulo\nNew York\nSão Paulo\n",
        "New York;Cape Town;0,5\nCape Town;São Paulo;0,5\n",
        '"V1","V2"\n"New York","Cape Town"\n"Cape Town","São Paulo"\n',
        '"","X1","X2"\n"1","New York","Cape Town"\n"2","Cape Town","São Paulo"\n',
        "Our offices, spring\nNew York\tCape Town\t0,5\nCape Town\tSão Paulo\t0,5\n",
        'Sites, links, costs\n\n"New York" "Cape Town" 0,5\n"Cape Town" "São Paulo" 0,5\n',
        "New York|Cape Town|0,5\nCape Town|São Paulo|0,5\n",
    ],
)
def test_names_may_hold_spaces_and_accents(read, text):
    assert read(text).edges == CITIES


@pytest.mark.parametrize("name", ["#1", "a, b; c", "1 2", 'the "big" one', "x # y", "=1+1", "../up", "a: b", " pad "])
def test_quotes_make_any_text_a_name(read, name):
    cell = '"' + name.replace('"', '""') + '"'
    assert set(read(f"hub,{cell}\n{cell},leaf\n").neighbours[name]) == {"hub", "leaf"}


@pytest.mark.parametrize("name", ["Ward #3", "C#", "10.0.0.1:5555", "O'Neil", "'s-Hertogenbosch", "Lab (east)", "007"])
def test_ordinary_names_need_no_quotes(read, name):
    assert set(read(f"hub,{name}\n{name},leaf\n").neighbours[name]) == {"hub", "leaf"}


def test_short_header_words_are_names_among_other_names(read):
    assert read("a b\nb c\n").names == ("a", "b", "c")
    assert read("V1 V2\nV2 V3\n").names == ("V1", "V2", "V3")


def test_similar_names_stay_apart_where_they_recur_or_stand_in_quotes(read):
    assert read("a A\nA b\nb a\n").names == ("A", "a", "b")
    assert read('"a" "A"\n').names == ("A", "a")
    assert read("1.0 1.1\n1.1 1.10\n").names == ("1.0", "1.1", "1.10")


def test_a_named_hub_above_numbered_nodes_is_no_title(read):
    assert read("hub 0\nhub 1\n0 1\n").names == ("0", "1", "hub")


def test_one_name_is_a_graph_of_one_node(read):
    assert read("solo\n").names == ("solo",)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_list_may_be_in_the_encodings_of_windows(tmp_path, encoding):
    (tmp_path / "g.csv").write_text("New York,Cape Town\r\nCape Town,São Paulo", encoding)
    assert load_graph(str(tmp_path / "g.csv"), None, 0).edges == CITIES


def test_a_title_is_named_and_a_plain_list_gives_no_notice(read):
    graph = read("Ring of 2 nodes\n1 2\n")
    assert graph.edges == [("1", "2")]
    assert "graph.txt: passed over line 1 as a title: 'Ring of 2 nodes'" in describe(graph)
    assert read("Ring of sites\n0 1 3\n1 0 2\n2 1 3\n3 2 0\n", "g.adjlist").edges == SQUARE
    assert read("# ours\nsource,target\n1,2\n").notices == ()


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("counts", ["7", "7 12", "12 7", "% made by us\n7 7 12"])
@pytest.mark.parametrize("form", ["{0} {1}\n", "{0} {1} 0.5\n", "{0} {1}\n{1} {0}\n"])
def test_a_first_line_of_counts_is_no_edge(read, first, counts, form):
    body = "".join(form.format(one + first, other + first) for one, other in nx.wheel_graph(7).edges)
    graph = read(f"{counts}\n{body}", "g.edges")
    assert graph == read(body, "g.edges")
    assert (len(graph.names), len(graph.edges)) == (7, 12)
    assert "gives counts, and is no edge" in graph.notices[0]


@pytest.mark.parametrize(
    "text",
    ["4 3\n1 2\n1 3\n1 4\n", "3 2\n0 1\n1 2\n", "5 9\n1 2\n2 3\n3 4\n4 5\n", "6\n0 1\n1 2\n"],
    ids=["a tree or a triangle", "three nodes or four", "cut short", "too few nodes"],
)
def test_counts_that_may_be_an_edge_or_are_untrue_get_a_question(read, text):
    with pytest.raises(InputError, match="line 1: it may give counts"):
        read(text)


def test_a_header_says_that_the_first_line_is_an_edge(read):
    assert len(read("source target\n4 3\n1 2\n1 3\n1 4\n").edges) == 4


def test_the_suffix_settles_what_the_rows_leave_open(read):
    text = "0 1 2\n1 2 3\n"
    with pytest.raises(InputError, match="line 1: '2' may be a weight or a neighbour; put the header"):
        read(text)
    assert read(text, "g.edgelist").edges == [("0", "1"), ("1", "2")]
    assert read(text, "g.ADJLIST").edges == [("0", "1"), ("0", "2"), ("1", "2"), ("1", "3")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("# nothing\n", "no nodes"),
        ("source,target\n", "no nodes"),
        ("0 1\n1 2\n5 6\n", "line 3: the graph is disconnected, with no path from '5', '6' to '0', '1', '2'"),
        ("a b\nc d\n", "disconnected"),
        ("a b\nb c\n0 1\n", "disconnected"),
        ("clinic,partner\na,b\nb,c\n", "line 1: .* start line 1 with #"),
        ("0 1\n1 2\n2", "line 3: it is not two names"),
        ("source,target\n0,1\n1,", "line 3: an edge needs two names"),
        ("source,target\n0,1,2\n", "line 2: an edge has at most 2 values"),
        ("0,1\n,2\n", "line 2: a node's name is empty"),
        ('a,b\nb,"c\n', "line 2: the quotes"),
        ("0 1 1\n1 2 0\n", "line 2: the edge .* the weight '0', which is not a positive number"),
        ("0 1 {'weight': 0}\n", "line 1: the edge .* the weight '0', which is not a positive number"),
        ("a b -1\n", "line 1: the edge .* the weight '-1'"),
        ("a b nan\n", "line 1: it is not two names and a weight"),
        ("source,target,weight\na,b,high\n", "line 2: the edge .* the weight 'high'"),
        ("New York Boston\nBoston Chicago\n", "line 1: .* quotes round names with spaces"),
        ("a b wifi\nb c cable\n", "line 1: it is not two names and a weight"),
        ("0 1\n1 2\n2, 3\n", "line 3: '2,' looks like a comment or several names"),
        ("0,1 2\n0,3\n", "line 1: '1 2' looks like a comment or several names"),
        ("(0, 1)\n(0, 2)\n", "looks like a comment or several names"),
        ("a,b #uplink\na,c\n", "line 1: 'b #uplink'"),
        ("a,#1\n#1,b\n", "line 1: '#1'"),
        ("Lima,Oslo\nOslo,Rome\nRome,LIMA\n", "line 3: 'LIMA' looks like another spelling of 'Lima' .line 1"),
        ("a,b\nb\u200b,c\nc,a\n", "line 2: .* another spelling of 'b'"),
        ("0,1\n1,NaN\n", "line 2: 'NaN' looks like a missing value"),
        ("0,1\n#REF!,1\n", "line 2: '#REF!'"),
        ("é,a\ne\u0301,a\n", "another spelling"),
        ("source,target\nsource,a\n", "line 1: it names a node, so cannot be the header"),
        ("0,1\nsource,target\n1,2\n", "line 1: it names a node, so cannot .* stand above it"),
        ("row,left,right\n1,1,2\n2,2,3\n", "line 1: it is not two names and a weight.* put the header"),
        ('node,neighbours\nhub,"a,b"\na,hub\nb,hub\n', "line 2: 'a,b' looks like several neighbours"),
        ("Site: a,Site: b\nSite: b,Site: c\n", "line 1: 'Site: b' looks like several"),
        ("a " + "b" * 65, "line 1: .* 65 characters"),
        ("a " * 3000, "line 1: it has more values than 1024 nodes need"),
        ("a " * 60_000, "line 1: it has over"),
        ("".join(f"0 {i}\n" for i in range(1, 1025)), "there are more than 1024 nodes"),
        ("".join(f"{i} {i + 1}\n" for i in range(9000)), "more than 1024 nodes"),
    ],
    ids=lambda value: value[:30],
)
def test_a_faulty_list_is_refused_with_its_file_line_and_fix(read, text, message):
    with pytest.raises(InputError, match=rf"graph\.txt: .*{message}") as caught:
        read(text)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["m.csv", "m.adj", "m.edges"])
@pytest.mark.parametrize(
    "text",
    [
        "0 1 1\n1 0 1\n1 1 0\n",
        "0.5,0.5,0\n0.5,0.25,0.25\n0,0.25,0.75\n",
        "0 1 0 1\n1 0 1 0\n0 1 0 1\n1 0 1 0\n",
        ",a,b,c\na,0,1,1\nb,1,0,1\nc,1,1,0\n",
        "0,1,2\n0,0,1,1\n1,1,0,1\n2,1,1,0\n",
        "0,1,2\n0,1,1\n1,0,1\n1,1,0\n",
        "a,b,c\n0,1,1\n1,0,1\n1,1,0\n",
    ],
)
def test_an_adjacency_matrix_is_refused(read, text, name):
    with pytest.raises(InputError, match=r"adjacency matrix|columns are unknown"):
        read(text, name)


@pytest.mark.parametrize("seed", range(20))
def test_a_bare_list_from_networkx_is_read_rightly_or_refused(read, seed):
    source = nx.connected_watts_strogatz_graph(4 + seed % 5, 2, 0.5, seed=seed)
    expected = {frozenset(map(str, edge)) for edge in source.edges}
    weighted = [f"{one} {other} {1 + (seed + one * other) % 7}" for one, other in source.edges]
    both_ways = [" ".join(map(str, [node, *source[node]])) for node in source]
    assert set(map(frozenset, read("\n".join(both_ways)).edges)) == expected
    for lines in (weighted, nx.generate_adjlist(source)):
        try:
            found = set(map(frozenset, read("\n".join(lines)).edges))
        except InputError:
            continue
        assert found == expected


@pytest.mark.parametrize("name", ["g.adjlist", "g.txt"])
@pytest.mark.parametrize("separator", " ,\t")
@pytest.mark.parametrize("source", [nx.cycle_graph(4), nx.star_graph(5), nx.path_graph("abc")])
def test_a_multiline_adjacency_list_is_refused(read, source, separator, name):
    with pytest.raises(InputError, match=r"line 2: .* multiline adjacency list"):
        read("\n".join(nx.generate_multiline_adjlist(source, separator)), name)
