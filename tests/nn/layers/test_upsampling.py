import numpy as np
import pytest

from tinygrad_nn import Upsample


@pytest.mark.parametrize(("length", "size"), [(2, 2), (3, 33), (10, 11), (49, 7), (7, 77)])
def test_nearest_indices_are_exact(length, size):
    y = Upsample(size)(np.arange(length)[None, None])
    assert y.data.ravel().tolist() == [index * length // size for index in range(size)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either size or scale_factor"),
        ({"size": 4, "scale_factor": 2}, "either size or scale_factor"),
        ({"size": 2.5}, "size must be an integer"),
        ({"scale_factor": (2, 0)}, "scale_factor must be a finite number > 0"),
        ({"scale_factor": 2, "mode": "bicubic"}, "mode must be one of"),
        ({"scale_factor": 2, "align_corners": True}, "align_corners requires"),
        ({"scale_factor": 2, "mode": "linear"}, "mode='bilinear' for images"),
        ({"size": (2, 2, 2)}, "2 spatial axes"),
        ({"scale_factor": 0.1}, "too short"),
    ],
)
def test_invalid_arguments_name_the_cause(options, message):
    with pytest.raises(ValueError, match=f"Upsample.*{message}"):
        Upsample(**options)(np.ones((1, 1, 3, 3)))
