import pytest

from sciray.sampling import select_evenly


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("nearest", [0, 4, 7, 11]), ("floor", [0, 3, 7, 11]), ("periodic", [0, 3, 6, 9]), ("stride", [0, 4, 8])],
)
def test_select_evenly_returns_a_subset_or_all_indices(mode, expected):
    assert select_evenly(12, 4, mode=mode).tolist() == expected
    assert select_evenly(3, 4, mode=mode).tolist() == [0, 1, 2]
    assert select_evenly(0, 4, mode=mode).tolist() == []
