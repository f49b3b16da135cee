import gc

import drjit as dr
import torch

from sciray.kernels import bridge


def test_a_frozen_kernel_takes_new_values_and_is_retraced_only_for_new_sizes(device):
    traced_sizes = []

    @bridge.freeze_kernel
    def sum_rows(jit, table, column_count):
        traced_sizes.append(len(table))
        return sum(bridge.split_columns(table, column_count))

    for shape in ((5, 3), (5, 3), (7, 3), (5, 3), (3, 5)):
        table = torch.rand(shape, device=device)
        torch.testing.assert_close(sum_rows(table, shape[1]).torch(), table.sum(1))
    assert traced_sizes == [15, 21, 15]


def test_static_arguments_with_repeated_values_get_separate_recordings(device):
    @bridge.freeze_kernel
    def scale_values(jit, values, shape):
        return values * shape[2]

    for shape in ((8, 12, 12), (8, 12, 8)):
        assert scale_values(torch.ones(2, device=device), shape)[0] == shape[2]


def test_gc_is_disabled_during_a_recording(device):
    @bridge.freeze_kernel
    def scale_values(jit, values):
        assert not gc.isenabled()
        return dr.fma(values, 2, 0)

    assert scale_values(torch.ones(3, device=device)).torch().sum() == 6
    assert gc.isenabled()
