import numpy as np

from prim_rules.nearest import nearest_by_scale, nearest_by_step
from tests.onnx_in.models import model, session_of
from tests.rules.layer_references import like
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case


def in_onnxruntime(x, axis, size, scale, coordinates, rounding):
    op = f'Resize<axes = [{axis}], coordinate_transformation_mode = "{coordinates}", nearest_mode = "{rounding}">'
    slot, given = (", s", np.array([size])) if scale is None else ("s", np.float32([scale]))
    source = model(f"(float[a, b] x) => (float[] y) {{ y = {op}(x, , {slot}) }}", 19, s=given)
    return session_of(source).run(None, {"x": x})[0]


def scaled(x, scale, *placing):
    return nearest_by_scale(x, 1, x.shape[1] * int(scale * 4) // 4, scale, *placing)


def scaled_in_onnxruntime(x, scale, *placing):
    return in_onnxruntime(x, 1, None, scale, *placing)


line, image = normal(2, 14), normal(1, 2, 14, 3)

SAMPLES = [
    Case(nearest_by_scale, line, 1, 46, None, "asymmetric", "floor", reference=in_onnxruntime),
    Case(scaled, line, 0.75, "half_pixel_symmetric", "round_prefer_ceil", reference=scaled_in_onnxruntime),
    Case(nearest_by_scale, line, 0, 5, None, "align_corners", "round_prefer_floor", reference=in_onnxruntime),
    Case(nearest_by_step, image, [46, 2], None, reference=like("interpolate", size=(46, 2))),
    Case(
        nearest_by_step,
        image,
        [21, 4],
        None,
        centred=True,
        layout="channels_first",
        reference=like("interpolate", size=(21, 4), mode="nearest-exact"),
    ),
]
