import numpy as np

import pirkit as pk
from prim_rules.sampling import crop_and_resize
from tests.rules.layer_references import F, in_torch, like, torch
from tests.rules.sample_arrays import normal
from tests.rules.sample_table import Case


def as_torch(x, grid, *options):
    return Case(pk.grid_sample, x, grid, *options, reference=like("grid_sample", *options))


def at_pixels(image, rows, columns, padding):
    """image[channels, height, width] at a grid of positions in pixels."""
    rows, columns = torch.broadcast_tensors(rows, columns)
    grid = torch.stack([(2 * columns + 1) / image.shape[2] - 1, (2 * rows + 1) / image.shape[1] - 1], -1)
    return F.grid_sample(image[None], grid[None], padding_mode=padding, align_corners=False)[0]


@in_torch
def deform_conv2d(x, offset, weight, bias, padding, mask):
    rows, columns = torch.arange(offset.shape[2])[:, None] - padding, torch.arange(offset.shape[3]) - padding
    y = bias[:, None, None].repeat(len(x), 1, *offset.shape[2:])
    for n in range(len(x)):
        for tap, (i, j) in enumerate(np.ndindex(*weight.shape[2:])):
            moved = at_pixels(x[n], rows + i + offset[n, 2 * tap], columns + j + offset[n, 2 * tap + 1], "zeros")
            y[n] += torch.einsum("oc,chw->ohw", weight[..., i, j], moved * mask[n, tap])
    return y


def each_box(pool):
    def reference(x, boxes, boxes_num, *options, **named):
        images = np.searchsorted(np.cumsum(boxes_num.numpy()), np.arange(len(boxes)), "right")
        return torch.stack([pool(x[i], box, *options, **named) for i, box in zip(images, boxes, strict=True)])

    return in_torch(reference)


@each_box
def roi_align(image, box, bins, sampling_ratio=-1):
    """For boxes that lie inside the image."""
    places = []
    for start, end in (box[1::2], box[::2]):
        count = bins * (sampling_ratio if sampling_ratio > 0 else int(np.ceil(float(end - start) / bins)))
        places.append(start - 0.5 + (torch.arange(count).double() + 0.5) * (end - start) / count)
    return F.adaptive_avg_pool2d(at_pixels(image, places[0][:, None], places[1], "border"), bins)


@each_box
def roi_pool(image, box, bins):
    left, top, right, bottom = (int(edge + 0.5) for edge in box)
    return F.adaptive_max_pool2d(image[:, top : bottom + 1, left : right + 1], bins)


def with_fixed_boxes(op, reference, **options):
    """The boxes take no gradient, so they are constants here."""

    def call(x, *arguments, **named):
        return op(x, pk.constant(boxes), np.array([1, 2]), *arguments, **named)

    call.__name__ = op.__name__
    return Case(
        call,
        normal(2, 3, 8, 9),
        2,
        **options,
        reference=lambda x, *a, **k: reference(x, boxes, np.array([1, 2]), *a, **k),
    )


image, grid = normal(2, 3, 5, 6), normal(2, 4, 7, 2)
boxes = np.array([[0.3, 1.2, 6.1, 6.8], [2.2, 0.4, 4.1, 3.3], [1.1, 2.3, 7.7, 5.2]], "float32")


def cropped(x, boxes, batch_indices, size):
    def along(image, first, last, count):
        places = np.linspace(first, last, count) * (image.shape[1] - 1)
        return np.apply_along_axis(lambda line: np.interp(places, range(len(line)), line, 0, 0), 1, image).swapaxes(
            1, 2
        )

    pairs = zip(x[batch_indices], boxes, strict=True)
    return np.stack([along(along(image, *box[::2], size[0]), *box[1::2], size[1]) for image, box in pairs])


def crop_at_corners(x):
    return crop_and_resize(x, pk.constant(corners), np.array([1, 0]), [2, 3])


corners = np.float32([[0.1, 0.05, 0.9, 0.8], [0.7, -0.4, 0.2, 0.9]])

SAMPLES = [
    Case(crop_at_corners, image, reference=lambda x: cropped(x, corners, [1, 0], [2, 3]).astype(x.dtype)),
    as_torch(image, grid, "bilinear", "zeros", True),
    as_torch(image, grid, "bilinear", "reflection", False),
    as_torch(image, grid, "nearest", "reflection", True),
    as_torch(image, grid, "bicubic", "border", False),
    as_torch(normal(1, 2, 3, 4, 5), normal(1, 2, 1, 4, 3), "bilinear", "border", True),
    Case(pk.affine_grid, normal(4, 2, 3), [4, 1, 3, 5], reference=like("affine_grid", [4, 1, 3, 5], True)),
    Case(
        pk.affine_grid, normal(2, 3, 4), [2, 1, 2, 1, 3], False, reference=like("affine_grid", [2, 1, 2, 1, 3], False)
    ),
    Case(
        pk.deform_conv2d,
        image,
        normal(2, 8, 6, 7),
        normal(4, 3, 2, 2),
        normal(4),
        padding=1,
        mask=normal(2, 4, 6, 7),
        reference=deform_conv2d,
    ),
    with_fixed_boxes(pk.roi_align, roi_align),
    with_fixed_boxes(pk.roi_align, roi_align, sampling_ratio=2),
    with_fixed_boxes(pk.roi_pool, roi_pool),
]
