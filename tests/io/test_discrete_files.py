import json
import re
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import factree as ft
from tests.support.discrete_oracles import random_graph, random_net, sprinkler
from tests.support.oracles import data_file

JOINT = [[0.02, 0.06, 0.12], [0.8, 0, 0]]
TEXTS = {
    "rows.bif": """network n { property made by hand; }
variable a { type discrete [ 2 ] { <5, >=5 }; }
variable b { type discrete [ 3 ] { x, y/z, w }; property at = (1, 2); }
probability ( b | a ) { /* in any
  order */ (>=5) 1, 0, 0;
  (<5) 0.1, 0.3, 0.6; }
probability ( a ) { table 0.2, 0.8; }
""",
    "default.bif": """variable a { type discrete[2] { "t; t" "f//" }; }
variable b { type discrete[3] { x y z }; }
probability (a) { table .2 .8; }
probability (b | a) { default 1 0 0; ("t; t") 1e-1 .3 .6; }
""",
    "whole.bif": """variable "a" { type discrete[2] { "t" "f" }; } // a "comment
variable "b" { type discrete[3] { "x" "y" "z" }; }
probability ("a") { table 0.2 0.8; }
probability ("b" "a") { table 0.1 1 0.3 0 0.6 0; }
""",
    "new.xml": """<BIF VERSION="0.3"><NETWORK>
<VARIABLE><NAME> a </NAME><OUTCOME>t</OUTCOME><OUTCOME>f</OUTCOME></VARIABLE>
<VARIABLE><NAME>b</NAME><OUTCOME>x</OUTCOME><OUTCOME>y</OUTCOME><OUTCOME>z</OUTCOME></VARIABLE>
<DEFINITION><FOR>a</FOR><TABLE>0.2 0.8</TABLE></DEFINITION>
<DEFINITION><FOR>b</FOR><GIVEN>a</GIVEN><TABLE>0.1 0.3 0.6 1 0 0</TABLE></DEFINITION>
</NETWORK></BIF>
""",
    "n.net": """net { label = "50% {off}"; }
node a { states = ("t t" "f"); }
discrete node b { states = ("" "" ""); }
potential (a) { data = (2 8); experience = 10; }
potential (b | a) { data = ((1 3 6) % a = t
  (1E-005 0 0)); }
""",
    "class.net": """class n { inputs = (); outputs = ();
node a { states = ("t" "f"); } node b { states = ("x" "y" "z"); }
potential (a) { data = (.2 .8); } potential (b | a) { data = ((.1 .3 .6) (1 0 0)); }
} % class n
""",
    "n.xdsl": """<?xml version="1.0" encoding="ISO-8859-1"?><smile><nodes>
<cpt id="a"><state id="t"/><state id="f"/><probabilities>0.2 0.8</probabilities></cpt>
<cpt id="b"><state id="x"/><state id="y"/><state id="z"/><parents>a</parents>
<probabilities>0.1 0.3 0.6 1 0 0</probabilities></cpt>
<deterministic id="c"><state id="on"/><state id="off"/><parents>b</parents>
<resultingstates>off on on</resultingstates></deterministic>
</nodes><extensions><genie/></extensions></smile>
""",
    "spaces.bif": """variable the a { type discrete [ 2 ] { (0, 1.5], (1.5, 3] }; }
variable b { type discrete [ 3 ] { very low, low, not low }; }
probability ( the a ) { table 0.2, 0.8 ; }
probability ( b | the a ) { ( (1.5, 3] ) 1, 0, 0; ( (0, 1.5] ) 0.1, 0.3, 0.6; }
""",
    "intervals.net": """node a { states = ((-1;1e+06[ [1e+06;2e+06) ); label = "[0;1]"; }
node the b { states = (x y z); }
potential (a) { data = (.2 .8); }
potential (the b | a) { data = ((.1 .3 .6) % a=(-1;1e+06[
  (1 0 0)); }
""",
    "noisy.xdsl": """<smile><nodes>
<cpt id="a"><state id="t"/><state id="f"/><probabilities>0.2 0.8</probabilities></cpt>
<noisymax id="b"><state id="x"/><state id="y"/><state id="z"/><parents>a</parents>
<strengths>1 0</strengths><parameters>1 0 0 0 0 1 0.1 0.3 0.6</parameters></noisymax>
</nodes></smile>
""",
    "pgmpy.uai": "BAYES\n2\n2 3\n2\n1 0\n2 0 1\n\n2\n0.2 0.8\n6\n0.1 1 0.3 0 0.6 0",
    "agrum.uai": "MARKOV\n2 # nbr Nodes\n2 3\n1\n2 0 1\n\n6 # {0, 1}\n2 80\n6 0\n12 0\n",
    "n.uai": "MARKOV\n2\n2 3\n2\n1 0\n2 0 1\n\n2\n2 8\n6\n0.1 0.3 0.6\n1 0 0\n",
}
ALIST = "# a comment\n3 2\n2 2\n1 2 1\n2 2\n1 0\n1 2\n2 0\n1 2\n2 3\n"


def read(folder, name, text, **options):
    (folder / name).write_bytes(text.encode())
    return ft.discrete.read(folder / name, **options)


@pytest.mark.parametrize("name", TEXTS)
def test_each_format_however_it_is_saved(name, tmp_path):
    text = TEXTS[name]
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n"), text.replace("\n", " \n\n").strip()):
        assert_allclose(read(tmp_path, name.upper(), saved).joint([0, 1]), JOINT)


@pytest.mark.parametrize("name", [*TEXTS, "n.alist"])
def test_damage_gives_a_model_or_a_typed_error(name, tmp_path):
    pieces = re.findall(r"\w+|\W", TEXTS.get(name, ALIST))
    refusals = []
    for place in range(len(pieces)):
        for rest in ([], pieces[place + 1 :], ["7", *pieces[place + 1 :]]):
            try:
                model = read(tmp_path, name, "".join(pieces[:place] + rest))
            except ft.FormatError as error:
                refusals.append(str(error))
            else:
                assert np.isfinite(model.infer().log_evidence)
    assert len(refusals) > len(pieces)
    assert all(name in message for message in refusals)


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("rows.bif", "(<5) 0.1", "(<6) 0.1", ":4: 'a' has no state '<6'. Did you mean '<5'"),
        ("rows.bif", "(<5) 0.1, 0.3, 0.6;", "", ":4: .*lacks the row"),
        ("rows.bif", "(<5) 0.1", "(>=5) 0.1", ":6: .*twice"),
        ("rows.bif", "0.1, 0.3", "0,1, 0,3", ":6: .*needs 3 numbers, found 5"),
        ("rows.bif", "0.3", "-0.3", ":6: .*'-0.3'"),
        ("rows.bif", "0.3", "0.5", r":4: P\(b \| a=<5\) sums to 1.2.*normalize"),
        ("rows.bif", "b | a", "b | aa", "Did you mean 'a'"),
        ("rows.bif", "( a ) { table", "( a | b ) { default", "a -> b -> a"),
        ("rows.bif", "*/", "", ":4: .*never closed"),
        ("new.xml", "<BIF", '<!DOCTYPE BIF [<!ENTITY e "x">]><BIF', ":1: entities"),
        (
            "new.xml",
            "<VARIABLE><NAME>b",
            '<VARIABLE TYPE="utility"><NAME>b',
            ":3: 'b' is a utility",
        ),
        ("n.net", "(2 8)", "(0 0)", r":4: P\(a\) sums to 0"),
        ("n.net", "discrete node", "decision", ":3: 'b' is a decision"),
        ("n.xdsl", "off on on", "off on onn", ":5: .*Did you mean 'on'"),
        ("noisy.xdsl", ">1 0<", ">1 1<", ":3: .*each state of 'a' once"),
        ("noisy.xdsl", ">1 0<", ">1<", ":3: 'b' needs 2 strengths"),
        ("noisy.xdsl", ">1 0 0", ">1 1 0", r":3: P\(b \| only a=f\) sums to 2"),
        ("agrum.uai", "{0, 1}", "{0, 2}", ":7: these are not the variables of factor 0"),
        ("spaces.bif", "( (0, 1.5] )", "( (0, 2] )", ":4: the row .* needs 1 labels"),
        ("n.uai", "2 0 1", "2 0 2", ":6: expected a variable"),
        ("n.uai", "1 0 0", "1 0", "cut short"),
        ("n.uai", "1 0 0", "1 0 0 0", ":12: expected the end"),
        ("n.alist", "2 3\n", "1 3\n", "bit 1 is in check 2"),
        ("n.txt", "", "", "format="),
    ],
)
def test_a_fault_is_named_with_its_line(name, old, new, words, tmp_path):
    with pytest.raises(ft.FormatError, match=words):
        read(tmp_path, name, TEXTS.get(name, ALIST).replace(old, new))


def test_names_without_quotes(tmp_path):
    net = read(tmp_path, "n.bif", TEXTS["spaces.bif"])
    assert net.states("the a") == ("(0, 1.5]", "(1.5, 3]")
    assert net.states("b") == ("very low", "low", "not low")
    net = read(tmp_path, "n.net", TEXTS["intervals.net"])
    assert net.states(net.parents("the b")[0]) == ("(-1;1e+06[", "[1e+06;2e+06)")
    more = 'node the { states = ("x"); } node b { states = ("x"); }'
    with pytest.raises(ft.FormatError, match="'the b' spells more than one list"):
        read(tmp_path, "n.net", TEXTS["intervals.net"] + more)


def two_parents(scope_ends, numbers):
    scopes = "1 0{}\n1 1{}\n3 0 1 2{}".format(*scope_ends)
    return f"BAYES\n3\n2 2 2\n3\n{scopes}\n\n2\n.5 .5\n2\n.5 .5\n8\n{numbers}"


@pytest.mark.parametrize(
    ("scope_ends", "numbers", "dialect"),
    [
        (("", "", ""), ".1 .9 .2 .8 .3 .7 .4 .6", None),
        (("", "", " # the child"), ".1 .9 .2 .8 .3 .7 .4 .6", None),
        ((" # P(a|)", " # P(b|)", "   # P(c | a, b)"), ".1 .9 .2 .8 .3 .7 .4 .6", None),
        ((" # a", " # b", " # c"), ".1 .9 .2 .8 .3 .7 .4 .6", "standard"),
        (("   # a", "   # b", "   # c"), ".1 .9 .3 .7 .2 .8 .4 .6", None),
        (("", "", ""), ".1 .9 .3 .7 .2 .8 .4 .6", "agrum"),
        (("", "", ""), ".1 .3 .2 .4 .9 .7 .8 .6", None),
    ],
)
def test_whose_order_a_table_is_in(scope_ends, numbers, dialect, tmp_path):
    graph = read(tmp_path, "n.uai", two_parents(scope_ends, numbers), dialect=dialect)
    assert_allclose(graph.conditional(2, [0, 1])[..., 0], [[0.1, 0.2], [0.3, 0.4]])
    assert bool(graph.notes) != numbers.startswith(".1 .9 .2")


def test_an_order_in_doubt_is_asked_for(tmp_path):
    with pytest.raises(ft.FormatError, match=r"in doubt.*dialect='agrum'"):
        read(tmp_path, "n.uai", two_parents(("\t# a", "\t# b", "\t# c"), "1 0 1 0 0 1 1 0"))
    rotation = "BAYES\n2\n3 3\n2\n1 0\n2 0 1\n\n3\n1 0 0\n9\n0 1 0 0 0 1 1 0 0"
    with pytest.raises(ft.FormatError, match=r"in doubt.*dialect='pgmpy'"):
        read(tmp_path, "n.uai", rotation)
    assert read(tmp_path, "n.uai", rotation, dialect="pgmpy").joint(1).tolist() == [0, 0, 1]
    ft.discrete.write(
        tmp_path / "n.uai",
        ft.discrete.BayesNet.from_tables(
            {"a": 3, "b": 3}, {"b": ["a"]}, {"a": [1, 0, 0], "b": np.eye(3)[[1, 2, 0]]}
        ),
    )
    assert ft.discrete.read(tmp_path / "n.uai").joint(1).tolist() == [0, 1, 0]


def test_a_wide_noisy_max_with_strengths_in_a_cycle(tmp_path):
    """Each parent's rows are for its states b, c and a. The child's first state is its highest."""
    names = [f"p{k}" for k in range(300)]
    states = '<state id="a"/><state id="b"/><state id="c"/>'
    prior = "<probabilities>.994 .002 .004</probabilities>"
    nodes = "".join(f'<cpt id="{name}">{states}{prior}</cpt>' for name in names)
    nodes += f"""<noisymax id="y">{states}<parents>{" ".join(names)}</parents>
        <strengths>{"1 2 0 " * 300}</strengths>
        <parameters>{".5 .3 .2 .1 .2 .7 0 0 1 " * 300} .01 .04 .95</parameters></noisymax>"""
    net = read(tmp_path, "n.xdsl", f"<smile><nodes>{nodes}</nodes></smile>")
    at_most_b = 0.99 * (1 - 0.0014) ** 300
    only_c = 0.95 * (1 - 0.0028) ** 300
    expected = [1 - at_most_b, at_most_b - only_c, only_c]
    for result in (net.infer(), net.propagate(), net.to_factor_graph().infer()):
        assert_allclose(result.marginals["y"], expected)
    assert_allclose(np.bincount(net.sample(4000, seed=0)["y"]) / 4000, expected, atol=0.03)
    assert list(net.most_probable({"y": "c"}).states.values()) == ["a"] * 300 + ["c"]
    inspect = [sys.executable, "-m", "factree", "inspect", tmp_path / "n.xdsl", "--json"]
    assert json.loads(subprocess.check_output(inspect))["arcs"] == 300


def test_small_files_cannot_ask_for_much(tmp_path):
    def wide(parents):
        names = [f"v{k}" for k in range(parents + 1)]
        declared = "".join(f"variable {name} {{ type discrete [2] {{a, b}}; }}" for name in names)
        return f"{declared} probability ({' '.join(names)}) {{ default 1 0; }}"

    for name, text in (
        ("a.bif", wide(26)),
        ("b.bif", wide(100)),
        ("c.xml", "<a>" * 1000),
        ("c.xdsl", "<a>" * 201 + "</a>" * 201),
        ("d.uai", "MARKOV 100 " + "999999 " * 100 + "0"),
    ):
        with pytest.raises(ft.LimitError, match=name):
            read(tmp_path, name, text)


def test_rescaling_is_reported(tmp_path):
    net = read(tmp_path, "n.bif", TEXTS["rows.bif"].replace("0.2, 0.8", "2, 8"), normalize=True)
    assert_allclose(net.joint(["a", "b"]), JOINT)
    assert net.notes == ["Rescaled 1 rows to sum to 1. The furthest, P(a), summed to 10."]


def test_deterministic_nodes_and_parity_lists(tmp_path):
    assert_allclose(read(tmp_path, "n.xdsl", TEXTS["n.xdsl"]).infer().marginals["c"], [0.18, 0.82])
    for text in (ALIST, ALIST.replace(" 0", "")):
        words = np.argwhere(read(tmp_path, "n.alist", text).joint("bit"))
        assert words.tolist() == [[0, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize(
    ("make", "name"), [(random_net, "n.bif.gz"), (random_net, "n.uai"), (random_graph, "n.uai")]
)
def test_written_models_read_back(make, name, tmp_path):
    for seed in range(15):
        model, _ = make(np.random.default_rng(seed))
        ft.discrete.write(tmp_path / name, model)
        again = ft.discrete.read(tmp_path / name)
        for (scope, table), (read_scope, read_table) in zip(
            model.factors(), again.factors(), strict=True
        ):
            assert [v.lstrip("v") for v in scope] == [v.lstrip("v") for v in read_scope]
            assert_allclose(read_table, table, rtol=1e-15)


def test_any_printable_name_survives_and_a_refusal_keeps_the_old_file(tmp_path):
    names = ["a b", 'q"\\', "//", "/*", "x;{}", "größe", "table", "property"]
    path = tmp_path / "n.bif"
    net = ft.discrete.BayesNet()
    for name in names:
        parents = net.variables[-1:]
        net.add(name, names, np.ones([8] * (len(parents) + 1)), parents, normalize=True)
    ft.discrete.write(path, net)
    net.add("two\nlines", 1, [1])
    with pytest.raises(ft.FormatError, match="cannot hold"):
        ft.discrete.write(path, net)
    again = ft.discrete.read(path)
    assert again.variables == again.states("//") == tuple(names)


def test_evidence_files(tmp_path):
    ft.discrete.write_evidence(
        path := tmp_path / "n.evid", sprinkler(), {"wet": "yes", "cloudy": 0}
    )
    assert ft.discrete.read_evidence(path) == {0: 0, 3: 1}
    for text, expected in (
        ("1\n2 0 0 3 1", {0: 0, 3: 1}),
        ("1 6 0", {6: 0}),
        ("0", {}),
        ("1 0", {}),
    ):
        path.write_text(text)
        assert ft.discrete.read_evidence(path) == expected
    for text in ("", "2 0 0", "2\n1 0 0\n1 0 1", "2 0 0 0 1"):
        path.write_text(text)
        with pytest.raises(ft.FormatError):
            ft.discrete.read_evidence(path)


def test_query_files(tmp_path):
    ft.discrete.write_query(path := tmp_path / "n.query", sprinkler(), ["rain", "cloudy"])
    assert (path.read_text(), ft.discrete.read_query(path)) == ("2 2 0\n", [2, 0])
    for text, words in (("2 1", "cut short"), ("1 1 2", "the end"), ("2 1 1", "twice")):
        path.write_text(text)
        with pytest.raises(ft.FormatError, match=words):
            ft.discrete.read_query(path)


@pytest.mark.parametrize("start", ["\n", "\n1\n", "\n7\n-BEGIN-\n", " 7 -BEGIN- 1 "])
def test_result_files_of_any_year(start, tmp_path):
    def result(task, solution):
        (tmp_path / "n.txt").write_text(task + start + solution)
        return ft.discrete.read_result(tmp_path / "n.txt")

    assert result("PR", "-2").log_evidence == pytest.approx(np.log(0.01))
    assert result("PR", "1").log_evidence == pytest.approx(np.log(10))
    assert [own.tolist() for own in result("MAR", "2 1 1 2 .25 .75").marginals] == [
        [1],
        [0.25, 0.75],
    ]
    assert [own.tolist() for own in result("MAR", "1 2 1 0").marginals] == [[1, 0]]
    assert result("MPE", "1 1").states == {0: 1}
    assert result("map", "3 1 0 2") == ("MPE", None, None, {0: 1, 1: 0, 2: 2})
    assert result("MMAP", "1 4 1").states == {4: 1}
    for task, solution in (("PR", "nan"), ("MAR", "2 2 .5 .5"), ("MMAP", "2 0 0 0 1"), ("X", "1")):
        with pytest.raises(ft.FormatError, match=r"n\.txt:\d"):
            result(task, solution)


def test_results_are_written(tmp_path):
    net = sprinkler()
    seen = {"wet": "yes"}

    def written(name, answer):
        ft.discrete.write_result(tmp_path / name, net, answer)
        return (tmp_path / name).read_text().split()

    assert float(written("n.PR", net.infer(seen))[1]) == pytest.approx(np.log10(0.6471))
    assert " ".join(written("n.txt", net.most_probable(seen))) == "MPE 4 1 0 1 1"
    assert " ".join(written("n.txt", net.most_probable(seen, variables="rain"))) == "MMAP 1 2 1"
    assert written("n.MAR", net.infer(seen))[:3] == ["MAR", "4", "2"]
    with pytest.raises(ft.InvalidValueError, match="marginals of all variables"):
        written("n.MAR", net.infer(seen, variables="rain"))
    assert ft.discrete.read_result(tmp_path / "n.MAR").marginals[2][1] == pytest.approx(0.707928)


def real(name):
    return ft.discrete.read(data_file(f"discrete/{name}"))


def test_dialects_of_one_net_agree(tmp_path):
    older = data_file("discrete/formats/javabayes-dog-problem.xml").read_text().partition("\n")[2]
    dogs = real("formats/javabayes-dog-problem.bif"), real("formats/javabayes-dog-v03.xml")
    for dog in (*dogs, read(tmp_path, "dog.xml", older)):
        assert_allclose(dog.table(2)[..., 0], [[0.99, 0.97], [0.9, 0.3]])
    alarm = real("bif/alarm.bif")
    hugin = real("formats/bnlearn-alarm.net")
    for name in alarm.variables:
        assert_allclose(hugin.table(name), alarm.table(name))
    assert real("formats/hugin-asia.net").infer().marginals["D"][0] == pytest.approx(0.4359706)
    assert "BatteryState" in real("formats/javabayes-car-starts.bif").notes[0]
    assert_allclose(real("formats/hugin-unnormalised.net").table("C2")[1, 1], [29 / 36, 7 / 36])
    assert real("formats/jayes-jpanel.xml").states("patterns")[0] == "VL-7"
    assert real("formats/hugin-experience.net").infer().log_evidence == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("agrum-edex.bifxml", ":13: it is not well-formed XML"),
        ("javabayes-asia.xml", ":1: it is not well-formed XML"),
        ("hugin-conditional-gaussian.net", "'[CDE]' is a continuous node"),
        ("genie-pinball-influence-diagram.xdsl", ":4: 'BusinessDecision' is a decision node"),
    ],
)
def test_real_files_that_are_refused(name, words):
    with pytest.raises(ft.FormatError, match=words):
        real(f"formats/{name}")


@pytest.fixture
def command(tmp_path):
    ft.discrete.write(tmp_path / "n.bif", sprinkler())

    def run(arguments):
        words = [sys.executable, "-m", "factree", "infer", *arguments.split()]
        return subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)

    return run


def test_the_command_answers(command, tmp_path):
    report = json.loads(command("n.bif -e wet=yes --json").stdout)
    assert report["marginals"]["rain"][1] == pytest.approx(0.707928)
    assert report["log_evidence"] == pytest.approx(np.log(0.6471))
    assert re.search(
        r"rain +no +0.292072\n +yes +0.707928", command("n.bif -e wet=0,1 -q rain").stdout
    )
    (tmp_path / "n.evid").write_text("1 3 1")
    assert re.search("rain +yes", command("n.bif --evidence-file n.evid --most-probable").stdout)
    (tmp_path / "rows.bif").write_text(TEXTS["rows.bif"])
    assert re.search("x +1\n.*exact", command("rows.bif -e a=>=5 --method loopy").stdout, re.DOTALL)


def test_the_command_solves_uai_tasks(command, tmp_path):
    (tmp_path / "n.query").write_text("2 2 1")
    command("n.bif -e wet=yes --query-file n.query -o n.MMAP")
    assert (tmp_path / "n.MMAP").read_text() == "MMAP\n2 2 1 1 0\n"
    (tmp_path / "theirs").write_text("MAR 4 2 .5 .5 2 .7 .3 2 .4 .6 2 .3529 .6471")
    report = json.loads(command("n.bif --compare theirs -o n.PR --json").stdout)
    assert report["difference"] == pytest.approx(0.1)
    assert ft.discrete.read_result(tmp_path / "n.PR").log_evidence == pytest.approx(0)


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("-o n.MMAP", 2, "needs --query"),
        ("-e rian=yes", 1, "Did you mean 'rain'"),
        ("-e rain=yes -e rain=no", 1, "both"),
        ("-e rain=no -e sprinkler=no -e wet=yes", 1, "impossible"),
        ("-e wet=yes --method loopy --max-iterations 1 -o n.MAR", 3, "did not converge"),
    ],
)
def test_the_command_refuses(command, tmp_path, arguments, code, words):
    done = command(f"n.bif {arguments}")
    assert (done.returncode, "Traceback" in done.stderr) == (code, False)
    assert words in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["n.bif"]


def test_inspection(tmp_path):
    ft.discrete.write(path := tmp_path / "n.BIF.gz", sprinkler())
    inspect = [sys.executable, "-m", "factree", "inspect", path]
    report = json.loads(subprocess.check_output([*inspect, "--json"]))
    assert (report["arcs"], report["parameters"]) == (4, 9)
    assert b"Bayes net" in subprocess.check_output(inspect)


def test_the_continuous_reader_and_writer_point_elsewhere(tmp_path):
    ft.discrete.write(path := tmp_path / "n.bif", sprinkler())
    with pytest.raises(ft.FormatError, match="factree infer"):
        ft.read(path)
    with pytest.raises(ft.FormatError, match="only g2o"):
        ft.write(path, ft.simulate_pose_graph(5).graph)
    assert ft.discrete.read(path).parameter_count == 9


def test_a_large_table_on_one_line(tmp_path):
    weights = np.random.default_rng(0).random((500, 400))
    numbers = " ".join(map(repr, weights.ravel().tolist()))
    (path := tmp_path / "wide.uai").write_text(f"MARKOV 2 500 400 1 2 0 1 {weights.size} {numbers}")
    marginal = ft.discrete.read(path).infer().marginals["0"]
    assert_allclose(marginal, weights.sum(axis=1) / weights.sum())


def test_bytes_that_are_not_utf8_matter_only_in_names(tmp_path):
    clean = TEXTS["rows.bif"].encode()
    (path := tmp_path / "n.bif").write_bytes(b"// caf\xe9\n" + clean)
    assert ft.discrete.read(path).states("b") == ("x", "y/z", "w")
    path.write_bytes(clean.replace(b"y/z", b"caf\xe9"))
    with pytest.raises(ft.FormatError, match=r"n\.bif:3: a name here is not UTF-8"):
        ft.discrete.read(path)
