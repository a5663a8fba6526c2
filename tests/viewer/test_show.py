"""The files that `pirkit show` writes, and the notebook's view."""

import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import pirkit as pk
from pir.text.listing import rows_of
from pirkit.cli import main
from pirkit.viewer.graphviz import dot_graph
from pirkit.viewer.kernels import kernels_page
from tests.viewer.programs import MARKUP, layers, named, with_a_gap, with_regions

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, [name for name, _ in attributes]))

    def handle_data(self, text):
        self.texts.append(text)


def drawn(prog, form):
    done = subprocess.run(["dot", f"-T{form}"], input=dot_graph(prog).encode(), capture_output=True, check=True)
    return done.stdout


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pk.save(layers(1), "model.pir")


def test_both_files_are_written_and_nothing_is_printed(model, capsys):
    assert main(["show", "model.pir", "--html", "out.html", "--dot", "out.dot"]) == 0
    assert capsys.readouterr() == ("", "")
    assert "softmax_0" in Path("out.html").read_text("utf-8")
    assert main(["show", "model.pir", "--dot"]) == 0
    assert capsys.readouterr().out == Path("out.dot").read_text("utf-8")


def test_a_text_without_its_weights_has_a_page(model):
    Path("model.txt").write_text(str(layers(1)))
    assert main(["show", "model.txt", "--html", "out.html"]) == 0
    assert '"kernel 0"' in Path("out.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model.pir --html ./model.pir", "must be different files"),
        ("model.pir --html old --dot old", "must be different files"),
        ("model.pir --html missing/out.html", "cannot write missing/out.html"),
        ("model.pir --summary --dot", "write the picture to a file"),
        ("model.pir --html old --target MatMul", "Softmax"),
        ("model.pir --html old --target old", "must be different files"),
        ("model.pir --target MatMul", "--target needs --html"),
        ("model.pir --html old --target MatMul --dot", "rules out --dot"),
        ("model.pir --html old --freeze --shape batch=1", "--freeze, --shape can only be used with --target"),
        ("absent.onnx --html old", "absent.onnx"),
    ],
)
def test_a_failure_changes_no_file(model, capsys, line, message):
    Path("old").write_text("kept")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(["show", *line.split()]) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def target_data(*arguments):
    assert main(["show", *arguments, "--html", "out.html"]) == 0
    return json.loads(re.search('"application/json">(.*)</script>', Path("out.html").read_text("utf-8"))[1])


@pytest.mark.parametrize(
    "flags",
    [
        "--fallback",
        "--fallback --freeze --shape n=3",
        "--allow-approximate --narrow --opset 19",
        "--keep Erf",
    ],
)
def test_the_page_of_a_target_has_the_nodes_that_lower_writes(model, flags):
    arguments = [with_a_gap("gap.onnx"), "--target", "MatMul,Add,Mul,Div,Exp,Tanh,Abs,Sign", *flags.split()]
    assert main(["lower", *arguments, "-o", "lowered.onnx"]) == 0
    lowered, data = onnx.load("lowered.onnx"), target_data(*arguments)
    bodies = {function.name: function.node for function in lowered.functions}
    nodes = [inner for node in lowered.graph.node for inner in bodies.get(node.op_type, [node])]
    assert [(item["name"], item["label"]) for item in data["primitives"]] == [(n.op_type, n.name) for n in nodes]
    assert data["inputs"] == [f"x: float32[{'3' if 'n=3' in flags else 'n'}, 2]"]
    remarks = "".join(data["origins"][data["sources"][2]["origin"]])
    assert ("approximated" in remarks, "left out" in remarks) == ("approximate" in flags, "fallback" in flags)


@pytest.mark.parametrize("name", [MARKUP, "line\nbreak\u2028\0", "<b>" * 1000], ids=range(3))
def test_no_name_changes_the_markup_or_the_links_for_a_target(model, name):
    def page_of(name):
        data = target_data(with_a_gap("gap.onnx", name), "--target", "MatMul,Sub", "--fallback")
        links = [item.get("origin") for column in ("sources", "primitives", "steps") for item in data[column]]
        return Parsed(Path("out.html").read_text("utf-8")).tags, links, list(map(len, data["origins"]))

    assert page_of(name) == page_of("plain")


@pytest.mark.parametrize("name", [MARKUP, "line\nbreak\u2028\0", "lone \ud800", "<b>" * 10_000], ids=range(4))
@pytest.mark.parametrize("render", [lambda prog: kernels_page(prog, *prog.inputs), pk.Program._repr_html_])
def test_no_name_changes_the_markup(scratch_rules, render, name):
    text = render(named(name)).encode().decode()
    assert Parsed(text).tags == Parsed(render(named("plain"))).tags


@needs_graphviz
def test_graphviz_reads_the_data_flow():
    graph = json.loads(drawn(layers(1), "json0"))
    titles = [node["label"].split("\\n")[0] for node in graph["objects"]]
    assert {(titles[edge["tail"]], titles[edge["head"]]) for edge in graph["edges"]} == {
        ("input x", "matmul"),
        ("parameter w0", "matmul"),
        ("matmul", "relu"),
        ("relu", "softmax"),
        ("softmax", "output y"),
    }


@needs_graphviz
def test_each_region_is_a_cluster_of_its_own_ops():
    objects = json.loads(drawn(with_regions(), "json0"))["objects"]
    clusters = [{objects[n]["label"].split("\\n")[0] for n in each["nodes"]} for each in objects if "nodes" in each]
    assert len(clusters) == 4
    assert {"exp", "yield"} in clusters
    assert not any("input x" in cluster for cluster in clusters)


@needs_graphviz
def test_graphviz_shows_a_name_as_it_is(scratch_rules):
    picture = ElementTree.fromstring(drawn(named(MARKUP), "svg"))
    assert f"input {MARKUP}" in [text.text for text in picture.findall(".//{*}text")]


def test_the_notebook_shows_the_ops_and_stops_at_a_limit():
    texts = Parsed(layers(1)._repr_html_()).texts
    assert {"matmul(x, w0)", "softmax(%3)", "float32[batch, 8]", "axis=-1, dtype=None", "relu_0"} <= set(texts)
    texts = Parsed(layers(110)._repr_html_()).texts
    assert "softmax_99" in texts and "matmul_100" not in texts
    assert any(text.startswith("and 30 more") for text in texts)


def test_rows_number_values_as_the_text_does_and_leave_out_large_constants():
    prog = with_regions()
    with prog:
        prog.output("z", pk.dropout(pk.Tensor(prog.inputs["x"])[:, None] + np.arange(100, dtype="float32"), 0.5))
    rows, text = list(rows_of(prog)), str(prog)
    listed = re.findall(r"^ *([%\d, ]+) = (\w+)\(", text[text.index("program seed") :], re.MULTILINE)
    assert [(row.results, row.name) for row in rows] == listed
    assert sum("not shown" in row.attributes for row in rows) == 1
