"""Valid models with one thing wrong. Each generator writes a file again and again, and says what it changed."""

import json
import re
import shutil
import zipfile

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

import pirkit as pk
from pir.primitive import PRIMITIVE_TABLE
from pir.tensor import emit
from tests.ir.test_text import everything
from tests.onnx_in.suite import all_cases
from tests.paddle_in.stored import ARCHIVE, MODELS

ODD_INTS = [0, 1, -1, 2, 3, -7, 64, 10**5, 10**9, 2**31 - 1, 10**12, 2**63 - 1, -(2**63)]
ODD_FLOATS = [0.0, -1.0, 0.5, 1e-30, 1e-6, 1e6, 1e30, float("inf"), float("nan")]
ODD_JSON = [None, True, -(10**30), "", "x", [], [0], [-1, 10**12], {}]
ODD_TOKENS = [
    *map(str, ODD_INTS), "9" * 399, "1.0", "nan", "None", "True", "Ellipsis", '"x"', '""', "[]", "{}", "[[0]]",
    "dim(n)", "dim($0)", "n", "$0", "bool", "float16", "operand(0)", "slice[0, 0, 0]", "int64[1](0)",
    'opaque("x")', "",
]  # fmt: skip


def primitive_programs():
    """A program for each sample of each primitive."""
    for name, primitive in PRIMITIVE_TABLE.items():
        for operands, attributes in primitive.samples(np.random.default_rng(0)) if primitive.samples else ():
            with pk.Program() as prog:
                inputs = [prog.input(f"x{place}", x.shape, x.dtype) for place, x in enumerate(operands)]
                prog.output("y", emit(name, *inputs, **attributes))
            yield prog


def texts(folder, chance):
    lowered = everything()
    pk.to_prim(lowered)
    small = [str(prog) for prog in primitive_programs() if any(op.attributes for op in prog.walk())]
    seeds = [re.sub(r' at ".*', "", text) for text in small + [str(everything()), str(lowered)] * 10]
    while True:
        pieces = re.split(r'("[^"\n]*"|[%@$]?[\w.]+|\[[^][]*\])', chance.choice(seeds))
        place = chance.randrange(1, len(pieces), 2)
        old, new = pieces[place], chance.choice(chance.choice([ODD_TOKENS, ODD_TOKENS, pieces[1::2]]))
        if old.startswith("[") and chance.random() < 0.7:
            items = old[1:-1].split(",")
            items[chance.randrange(len(items))] = new
            new = f"[{','.join(items)}]"
        if chance.random() < 0.3:  # a size that changes everywhere can stay well-typed
            text = re.sub(rf"(?<![\w%@$]){re.escape(old)}(?!\w)", lambda _, new=new: new, "".join(pieces))
        else:
            text = "".join([*pieces[:place], new, *pieces[place + 1 :]])
        lines = text.splitlines()
        if chance.random() < 0.1:
            lines[chance.randrange(len(lines))] = chance.choice(lines)
        (folder / "model.txt").write_text("\n".join(lines))
        yield folder / "model.txt", f"{new} for {old} after {''.join(pieces[:place])[-60:]!r}"


def _places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from _places(tree[key])


def _changed_json(document, chance, places):
    """The document's text with one field changed, and what that was."""
    holder, key = chance.choice(places)
    before = holder[key]
    holder[key] = after = chance.choice(chance.choice([ODD_INTS, ODD_INTS, ODD_FLOATS, ODD_JSON]))
    text = json.dumps(document)
    holder[key] = before
    return text, f"{after!r} for {key!r}: {str(before)[:60]}"


def pir_headers(folder, chance):
    pk.save(everything(), folder / "model.pir")
    whole = (folder / "model.pir").read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8:end])
    checksums = json.loads(header["__metadata__"]["checksums"])
    while True:
        if chance.random() < 0.7:
            text, change = _changed_json(header, chance, list(_places(header)))
        else:
            inner, change = _changed_json(checksums, chance, list(_places(checksums)))
            text = json.dumps(header | {"__metadata__": header["__metadata__"] | {"checksums": inner}})
        (folder / "model.pir").write_bytes(len(text).to_bytes(8, "little") + text.encode() + whole[end:])
        yield folder / "model.pir", change


def paddle_programs(folder, chance):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(folder)
    models = {path: json.loads(path.read_text()) for path in sorted(folder.glob("*/model.json"))}
    while True:
        path = chance.choice(list(models))
        every = list(_places(models[path]))
        settings = [(holder["AT"], "D") for holder, key in every if key == "AT" and "D" in holder["AT"]]
        settings += [place for holder, _ in settings for place in _places(holder) if place[1] != "#"]
        operands = [(holder, key) for holder, key in every if key == "%"]
        numbers = [(holder, key) for holder, key in settings if type(holder[key]) in (int, float)] or every
        for _ in range(4):
            text, change = _changed_json(models[path], chance, chance.choice([every, operands, numbers, numbers]))
            path.write_text(text)
            yield path, change


def _change_attribute(model, chance):
    """Also adds attributes that the node left at their defaults."""
    node = chance.choice(model.graph.node)
    known = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
    if not known:
        return _change_constant(model, chance)
    name = chance.choice(sorted(known))
    attribute = next((each for each in node.attribute if each.name == name), None)
    attribute = attribute or node.attribute.add(name=name, type=int(known[name].type))
    if attribute.type == AttributeProto.INTS:
        attribute.ints.extend([] if attribute.ints else [1] * chance.randrange(1, 5))
        attribute.ints[chance.randrange(len(attribute.ints))] = chance.choice(ODD_INTS)
    elif attribute.type == AttributeProto.INT:
        attribute.i = chance.choice(ODD_INTS)
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = chance.choice(ODD_FLOATS)
    elif attribute.type == AttributeProto.STRING:
        attribute.s = chance.choice([b"", b"\xff", attribute.s * 1000, attribute.s[:-1]])
    else:
        node.attribute.remove(attribute)
    return f"{node.op_type}: {' '.join(str(attribute).split())[:100]}"


def _change_constant(model, chance):
    tensors = [*model.graph.initializer, *(a.t for node in model.graph.node for a in node.attribute if a.HasField("t"))]
    if not tensors:
        return _change_input(model, chance)
    tensor = chance.choice(tensors)
    array = numpy_helper.to_array(tensor).copy()
    if array.size and chance.random() < 0.8:
        with np.errstate(all="ignore"):
            odd = np.array(chance.choice(ODD_FLOATS if array.dtype.kind == "f" else ODD_INTS)).astype(array.dtype)
        array.flat[chance.choice([slice(None), chance.randrange(array.size)])] = odd
    else:
        array = np.resize(array, chance.choice([(), (0,), (1, 1), (array.size + 1,), (5000,)]))
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return f"{tensor.name} = {array.ravel()[:8]} of shape {array.shape}"


def _change_input(model, chance):
    if not model.graph.input:
        return _change_wiring(model, chance)
    value = chance.choice(model.graph.input)
    sizes = value.type.tensor_type.shape.dim
    if not sizes or chance.random() < 0.2:
        value.type.tensor_type.elem_type = chance.randrange(18)
    elif chance.random() < 0.2:
        sizes.pop()
    else:
        chance.choice(sizes).dim_value = chance.choice(ODD_INTS)
    return f"the input {onnx.helper.printable_value_info(value)}"


def _change_wiring(model, chance):
    node = chance.choice(model.graph.node)
    names = chance.choice([node.input, node.output])
    other = chance.choice(["", *node.input, *node.output])
    if names and chance.random() < 0.7:
        names[chance.randrange(len(names))] = other
    elif chance.random() < 0.5:
        names.append(other)
    else:
        model.opset_import[0].version = chance.randrange(7, 24)
    return f"{node.op_type}: {node.input} -> {node.output} in opset {model.opset_import[0].version}"


def onnx_models(folder, chance):
    """The standard's own cases, with their short inputs as constants, since those are what the importer reads."""
    by_ops = {}
    for case in all_cases():
        if case.in_scope and "_expanded" not in case.name:
            by_ops.setdefault(tuple(sorted(case.op_types)), []).append(case)
    while True:
        case = chance.choice(chance.choice(list(by_ops.values())))
        model = onnx.load_from_string(case.model)
        for value, array in list(zip(model.graph.input, case.data_sets[0][0], strict=False)):
            if array.ndim <= 1 and array.size <= 8 and chance.random() < 0.9:
                model.graph.initializer.append(numpy_helper.from_array(array, value.name))
                model.graph.input.remove(value)
        change = chance.choice([_change_attribute, _change_attribute, _change_constant, _change_input, _change_wiring])
        described = change(model, chance)
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        yield folder / "model.onnx", f"{case.name}: {described}"


def raw_bytes(folder, chance):
    """Any of the files with a few bytes cut, repeated or overwritten."""
    shutil.copytree(MODELS / "cond_while", folder, dirs_exist_ok=True)
    (folder / "model.txt").write_text(str(everything()))
    pk.save(everything(), folder / "model.pir")
    pk.save(pk.load(folder / "model.json"), folder / "model.onnx")
    with pk.Program() as heavy:  # the importer walks a large file's fields itself
        heavy.output("y", heavy.input("x", [2**14], "float32") * heavy.parameter("w", np.zeros(2**14, "float32")))
    pk.save(heavy, folder / "heavy.onnx")
    files = {path: path.read_bytes() for path in sorted(folder.iterdir()) if path.suffix != ".npz"}
    while True:
        path, whole = chance.choice(list(files.items()))
        start = chance.randrange(min(len(whole), 400) if path.stem == "heavy" else len(whole))
        length = chance.choice([1, 1, 1, 2, 8, 40])
        new = chance.choice(
            [b"", b"\xff" * length, bytes(length), chance.randbytes(length), whole[start:][:length] * 2]
        )
        end = len(whole) if chance.random() < 0.1 else start + length
        path.write_bytes(whole[:start] + new + whole[end:])
        yield path.with_suffix(".json") if path.suffix == ".pdiparams" else path, f"{new} at {path.name}[{start}:{end}]"
        path.write_bytes(whole)
