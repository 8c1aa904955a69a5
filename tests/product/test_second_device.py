"""The main jobs where there is no GPU: on a simulated device that refuses tensors from another."""

import copy

import pytest
import torch
from torch import nn

import gramian as gm
from tests.kernels.finite.second_device import DEVICE, SecondDevice
from tests.product.test_gpu import X, Y, cnn, mlp


def test_the_learning_rate_is_the_cpus():
    torch.manual_seed(0)
    module, loss = mlp(), nn.CrossEntropyLoss(torch.arange(1.0, 11))
    expected = gm.learning_rate(module, X, Y, loss=loss, optimizer="momentum").value
    with SecondDevice():
        found = gm.learning_rate(
            module.to(DEVICE), X.to(DEVICE), Y, loss=loss.to(DEVICE), optimizer="momentum"
        )
    assert found.value == pytest.approx(expected, rel=1e-3)


def test_a_ranking_on_data_is_the_cpus():
    torch.manual_seed(0)
    here = {"mlp": mlp(), "cnn": cnn()}
    expected = gm.rank(here, by="data", x=X[:100], y=Y[:100])
    with SecondDevice():
        there = {name: copy.deepcopy(module).to(DEVICE) for name, module in here.items()}
        found = gm.rank(there, by="data", x=X[:100], y=Y[:100])
    assert [row.score for row in found.rows] == pytest.approx([row.score for row in expected.rows], rel=1e-2)


def test_the_simulated_device_indexes_by_a_list():
    with SecondDevice():
        assert torch.arange(7.0).to(DEVICE)[[0, 2, 5]].cpu().tolist() == [0, 2, 5]
