"""No text of a model file becomes a kernel's code, a path or markup."""

import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import pirkit as pk
from pirkit.backend import executable
from pirkit.cli import main
from tests.files.mutations import primitive_programs
from tests.paddle_in.building import Builder, record

PLANTED = "planted"
NAMES = {
    "code": f"x'''\"\"\"\r\n{PLANTED} = open('{PLANTED}', 'w')\n#",
    "identifier": PLANTED,
    "path": f"../{PLANTED}",
    "markup": f"</script><!--<{PLANTED} a=\"'>",
}
W = np.float32([1, 2])


def onnx_file(name, folder):
    graph = helper.make_graph(
        [helper.make_node("Mul", [name, f"{name}w"], [f"{name}y"], name, name)],
        name,
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [name, 2])],
        [helper.make_tensor_value_info(f"{name}y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(W, f"{name}w")],
    )
    (folder / "model.onnx").write_bytes(helper.make_model(graph, producer_name=name).SerializeToString())
    return folder / "model.onnx"


def paddle_file(name, folder):
    model = Builder()
    y = model.op("multiply", model.input(name, [-1, 2]), model.parameter(f"{name}w", [2]), struct_name=name)
    model.op("fetch", y, name=f"{name}y", col=0)
    (folder / "model.pdiparams").write_bytes(record(W))
    return model.save(folder)


def pir_file(name, folder):
    quoted, weight = json.dumps(name), json.dumps(f"{name}w")
    matrix = f"float32[{quoted}, 2]"
    prog = pk.parse(f"""
        rule @0 {{x=operand(0), w=operand(1), {quoted}={quoted}}} (%0: {matrix}, %1: float32[2]) {{
          require() {{left=dim({quoted}), relation=">=", right=1, message={quoted}}}
          %2 = broadcast(%1) {{shape=[dim({quoted}), 2]}} : {matrix} at {quoted} in {quoted}
          %3 = mul(%0, %2) : {matrix} at {quoted} in {quoted}
          yield %3
        }}
        program {{
          input {quoted} %0: {matrix}
          parameter {weight} %1: float32[2]
          %2 = {quoted}(%0, %1) @0 : {matrix} at {quoted}
          output {json.dumps(f"{name}y")} %2
        }}""")
    prog.state[f"{name}w"] = W
    pk.save(prog, folder / "model.pir")
    return folder / "model.pir"


def tags(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, [key for key, _ in attributes]))
    parser.feed(page)
    return found


@pytest.fixture
def kernel_sources(monkeypatch):
    """Every source that the test hands to the compiler or looks up in its cache."""
    sources, load = [], executable.load_kernels
    monkeypatch.setattr(executable, "load_kernels", lambda batch, *rest: sources.extend(batch) or load(batch, *rest))
    return sources


@pytest.mark.parametrize("kind", NAMES)
@pytest.mark.parametrize("write", [onnx_file, paddle_file, pir_file])
def test_a_name_stays_data(write, kind, tmp_path, monkeypatch, kernel_sources):
    folder, name = tmp_path / "model", NAMES[kind]
    folder.mkdir()
    monkeypatch.chdir(folder)
    assert main(["show", str(write("plain", folder)), "--html", "plain.html"]) == 0
    path = write(name, folder)
    (y,) = pk.compile(pk.load(path))({name: [[3, 4]]}).values()
    assert y.tolist() == [[3, 8]]
    assert kernel_sources and not any(PLANTED in source for source in kernel_sources)

    np.savez("x.npz", **{name: np.float32([[3, 4]])})
    assert main(["run", str(path), "--input", "x.npz", "-o", "y.npz"]) == 0
    assert main(["lower", str(path), "-o", "lowered.onnx", "--check"]) == 0
    assert main(["show", str(path), "--html", "page.html"]) == 0
    assert tags((folder / "page.html").read_text()) == tags((folder / "plain.html").read_text())
    assert not list(tmp_path.rglob(f"*{PLANTED}*"))


def test_no_attribute_of_a_primitive_can_be_a_text():
    """So none can carry code to the generator. The few that are texts name one of a fixed set."""
    tried = 0
    for text in {str(prog) for prog in primitive_programs()}:
        for line in re.finditer(r"\) \{.*\}", text):
            for value in re.finditer(r'(?<=[=\[ ])("\w*"|[-\w.]+)(?=[,\]}])', line[0]):
                start, end = (line.start() + place for place in value.span())
                tried += 1
                with pytest.raises(pk.PirError):
                    pk.parse(f'{text[:start]}"{PLANTED}"{text[end:]}')
    assert tried > 200
