import numpy as np

from prim_rules import detection as rules
from tests.rules.sample_table import Case

rng = np.random.default_rng(0)
boxes, scores = rng.random((2, 9, 4), np.float32), rng.random((2, 3, 9), np.float32)


def overlap(a, b):
    (a_low, a_high), (b_low, b_high) = np.sort(a.reshape(2, 2), 0), np.sort(b.reshape(2, 2), 0)
    shared = np.clip(np.minimum(a_high, b_high) - np.maximum(a_low, b_low), 0, None).prod()
    return shared and shared / ((a_high - a_low).prod() + (b_high - b_low).prod() - shared)


def non_max_suppression(boxes, scores, limit, iou_threshold=0.0, score_threshold=-np.inf):
    rows = []
    for image, category in np.ndindex(scores.shape[:2]):
        kept = []
        for box in np.argsort(-scores[image, category], kind="stable"):
            clear = all(overlap(boxes[image, box], boxes[image, other]) <= iou_threshold for other in kept)
            if clear and scores[image, category, box] > score_threshold:
                kept.append(box)
        rows += [(image, category, box) for box in kept[:limit]]
    return np.array(rows, np.int64).reshape(-1, 3)


SAMPLES = [
    Case(rules.non_max_suppression, boxes, scores, 4, 0.1, 0.3, reference=non_max_suppression),
    Case(rules.non_max_suppression, boxes, scores, 100, reference=non_max_suppression),
    Case(rules.non_max_suppression, boxes, scores, 0, reference=non_max_suppression),
]
