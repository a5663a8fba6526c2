"""Writing a model.json by hand, for what Paddle will not export."""

import itertools
import json

_TAGS = {bool: "0.a_bool", int: "0.a_i64", float: "0.a_f64", str: "0.a_str"}


def attribute(value):
    if isinstance(value, list):
        return {"#": "0.a_array", "D": [attribute(item) for item in value]}
    return {"#": "0.a_f64", "VD": "NaN"} if value != value else {"#": _TAGS[type(value)], "D": value}


def tensor_type(shape, element="f32"):
    return {"#": "0.t_dtensor", "D": [{"#": f"0.t_{element}"}, list(shape), "NCHW", [], 0]}


def region(ops, arguments=()):
    return {"blocks": [{"args": [{"#": number} for number in arguments], "ops": ops}]}


class Builder:
    def __init__(self):
        self.ops = []
        self.numbers = itertools.count(1)

    def op(self, kind, *operands, types=None, regions=(), **attributes):
        """Add an op, and give the id of its result, or the ids if `types` lists several."""
        results = [{"%": next(self.numbers), "TT": each} for each in ([tensor_type([])] if types is None else types)]
        self.ops.append(
            {
                "#": kind if "." in kind else f"1.{kind}",
                "I": [{"%": number} for number in operands],
                "O": results,
                "A": [{"N": key, "AT": attribute(value)} for key, value in attributes.items()],
                "regions": list(regions),
            }
        )
        return results[0]["%"] if len(results) == 1 else [result["%"] for result in results]

    def input(self, name, shape, element="f32"):
        return self.op("data", types=[tensor_type(shape, element)], name=name)

    def parameter(self, name, shape):
        result = {"%": next(self.numbers), "TT": tensor_type(shape)}
        self.ops.append({"#": "p", "A": [0, 1, 1, name], "O": result, "OA": [1, 1, 0]})
        return result["%"]

    def number(self, value, dtype="float32"):
        return self.op("full", shape=[1], value=value, dtype=dtype)

    def ints(self, *values):
        return self.op("full_int_array", value=list(values), dtype="int64")

    def region(self, build, arguments=()):
        """The region in which `build` adds ops and returns what is yielded."""
        outer, self.ops = self.ops, []
        self.op("2.yield", *build(), types=[])
        inner, self.ops = self.ops, outer
        return region(inner, arguments)

    def save(self, folder, *outputs):
        for column, output in enumerate(outputs):
            self.op("fetch", output, name=f"y{column}", col=column)
        document = {"base_code": {"magic": "pir", "version": 4}, "program": {"regions": [region(self.ops)]}}
        (folder / "model.json").write_text(json.dumps(document))
        return folder / "model.json"


def record(array):
    """A short float32 vector, as a .pdiparams file holds it."""
    return bytes(16) + (4).to_bytes(4, "little") + bytes([0x08, 5, 0x10, len(array)]) + array.astype("<f4").tobytes()
