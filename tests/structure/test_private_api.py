"""Each private name of another library still means what it is used for.

The Dask one is in test_cluster.py, and that of torchmetrics in examples/lightning.
"""

from importlib import metadata

import numpy as np
import pytest
import torch
from torch import nn

from parallel_trainer.support import private_api


def test_a_modules_mappings_are_live():
    layer = nn.BatchNorm1d(2)
    layer.register_buffer("cache", torch.zeros(1), persistent=False)
    private_api.own_buffers(layer)["running_mean"] = mean = torch.ones(2)
    assert layer.running_mean is mean
    assert private_api.own_parameters(layer)["weight"] is layer.weight
    assert [private_api.is_persistent(layer, name) for name in ("running_mean", "cache")] == [True, False]


def test_the_base_classes_cover_their_layers():
    assert all(issubclass(kind, private_api.batch_norm_class()) for kind in (nn.BatchNorm3d, nn.SyncBatchNorm))
    assert not issubclass(nn.InstanceNorm1d, private_api.batch_norm_class())
    assert all(issubclass(kind, private_api.dropout_class()) for kind in (nn.Dropout2d, nn.AlphaDropout))


def test_a_recurrent_layer_lists_its_weights_in_its_caches_alone():
    layer = nn.LSTM(2, 2)
    lists = [name for name, value in vars(layer).items() if isinstance(value, list) and torch.is_tensor(value[0])]
    assert lists
    assert all(map(private_api.is_rnn_weight_cache, lists))


def test_a_parameter_can_be_moved_and_its_writes_are_counted():
    parameter, memory = nn.Parameter(torch.zeros(2)), torch.ones(2)
    private_api.set_data(parameter, memory)
    assert parameter.data_ptr() == memory.data_ptr()
    before = private_api.write_count(parameter)
    parameter.detach().add_(1)
    assert private_api.write_count(parameter) > before


def test_a_thread_knows_its_backward_pass_and_its_function_modes():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda gradient: seen.append(private_api.is_in_backward_pass()))
    x.sum().backward()
    assert seen == [True] and not private_api.is_in_backward_pass()
    with torch.overrides.BaseTorchFunctionMode() as outer, torch.overrides.BaseTorchFunctionMode() as inner:
        assert private_api.function_modes() == [outer, inner]


def test_a_running_functions_variables_can_be_set():
    best = 1
    private_api.set_locals(private_api.calling_frame(), {"best": 2})
    assert best == 2


def test_the_memory_format_of_a_tensor_whose_strides_fit_both():
    weight = torch.zeros(8, 4, 1, 1)
    assert private_api.memory_format(weight) == torch.contiguous_format
    assert private_api.memory_format(weight.to(memory_format=torch.channels_last)) == torch.channels_last


def test_lists_of_tensors_are_copied_and_added():
    targets, sources = [torch.zeros(2), torch.zeros(3)], [torch.ones(2), torch.full([3], 2.0)]
    private_api.foreach_copy(targets, sources)
    assert [total.tolist() for total in private_api.foreach_sum(targets, sources)] == [[2, 2], [4, 4, 4]]


@pytest.mark.parametrize("rule", ["sgd", "adam", "adamw"])
def test_the_fused_kernels_exist(rule):
    """tests/reference holds their steps to those of torch.optim."""
    assert private_api.fused_step(rule).__name__ == f"_fused_{rule}_"


def test_the_counter_of_cuda_memory_can_be_reached(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.UntypedStorage, "_release_ipc_counter_cuda", lambda *given: calls.append(given))
    private_api.release_cuda_ipc_counter(b"handle", 3)
    assert calls == [(b"handle", 3)]


def test_a_packages_folder_gives_its_version():
    assert private_api.metadata_folder(metadata.distribution("numpy")).name == f"numpy-{np.__version__}.dist-info"


def test_the_map_behind_an_array(tmp_path):
    assert len(private_api.memory_map(np.memmap(tmp_path / "values", np.uint8, "w+", shape=16))) == 16
    assert private_api.memory_map(np.zeros(1)) is None


def test_operators_are_seen_below_autograd_and_can_be_called_again():
    seen, x = [], torch.ones(2, requires_grad=True)
    with private_api.intercept_operators(lambda op, args, kwargs: (seen.append(op), op(*args, **kwargs))[1]):
        assert x.neg().grad_fn is not None
    assert [private_api.schema_of(op).name for op in seen] == ["aten::neg"]
    with private_api.below_autograd():
        assert private_api.kernel_of(seen[0])(x).grad_fn is None and torch.is_grad_enabled()
    with pytest.raises(RuntimeError):
        private_api.assert_true(torch.tensor(False))


def test_a_profile_shows_calls_within_calls_and_prints_nothing(capfd):
    x = torch.ones(2, 2)
    with private_api.profiled_calls() as calls:
        nn.functional.linear(x, x).sum().item()
    assert [call.name for call in calls] == ["aten::linear", "aten::sum", "aten::item"]
    assert [call.name for call in calls[2].calls] == ["aten::_local_scalar_dense"]
    assert capfd.readouterr() == ("", "")


def test_composite_operators_are_told_from_kernels():
    assert all(map(private_api.is_composite, private_api.overloads_of("item")))
    assert not any(map(private_api.is_composite, private_api.overloads_of("mm")))
    assert set(map(private_api.is_composite, private_api.overloads_of("max"))) == {True, False}


def test_hooks_are_found():
    x = torch.ones(2, requires_grad=True)
    x.register_hook(abs), x.register_post_accumulate_grad_hook(repr)
    assert [list(hooks.values()) for hooks in private_api.tensor_hooks(x)] == [[abs], [repr]]
    with nn.modules.module.register_module_forward_hook(print):
        assert any(print in hooks.values() for hooks in private_api.global_module_hooks())
    assert private_api.calling_frame().f_code.co_name == "test_hooks_are_found"
