"""Transformers' frames. `test_explicit.py` checks the same graphs against the explicit matrix."""

import numpy as np
import pytest
import torch
from torch import nn

import gramian as gm
from gramian.frames.potential.excess import block_excess
from tests.frames.deep.graphs import TRANSFORMERS, conv, linear, reading, rearrange, sequence, tokenwise
from tests.frames.deep.oracle import explicit_excess


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_the_minimum_is_attained_and_bracketed(name):
    best = gm.min_potential(TRANSFORMERS[name], effort=0.01)
    assert explicit_excess(best.frame().to_dense()).item() == pytest.approx(best.excess, rel=1e-7, abs=1e-8)
    assert best.excess_lower <= best.excess


def test_narrow_copies_keep_grouped_keys_and_shared_layers():
    options = {"width": 192, "depth": 2, "heads": 4, "key_heads": 2, "hidden": 250, "vocabulary": 301}
    document = gm.transformer_network([3], 2, **options).to_dict()
    next(node for node in document["nodes"] if node["id"] == "blocks.1.mlp.up")["weight_of"] = (
        "blocks.0.mlp.up"
    )
    best = gm.min_potential(document, effort=0.02)
    assert "narrow copies" in best.method
    assert sum(block_excess(best.frame()).values()) == pytest.approx(best.excess, rel=1e-9)


def test_a_filter_used_at_two_strides_keeps_its_taps():
    net = sequence([2, 6, 6], conv(2), "relu", conv(2), "relu", conv(2, stride=3, weight_of="n2"), "relu")
    best = gm.min_potential(net, effort=0.01)
    assert explicit_excess(best.frame().to_dense()).item() == pytest.approx(best.excess, rel=1e-7, abs=1e-8)


def test_queries_keys_and_linear_branches_are_left_out_with_notes():
    module = gm.architecture(TRANSFORMERS["grouped keys and a gated MLP"]).to_module(seed=0)
    penalty = gm.PotentialPenalty(module)
    penalty().backward()
    moved = {part: module.layer(f"blocks.0.{part}").weight.grad is not None for part in
             ("attention.query", "attention.key", "attention.value", "mlp.gate", "mlp.up", "mlp.down")}  # fmt: skip
    assert [part for part in moved if not moved[part]] == ["attention.query", "attention.key", "mlp.up"]
    assert all(any(words in note for note in penalty.notes) for words in ("value path", "gated MLP", "RMS"))


def test_token_ids_become_one_hot_targets():
    frame = gm.present_potential(gm.architecture(TRANSFORMERS["tied tokens"]).to_module(seed=0)).frame()
    np.testing.assert_array_equal(frame.targets(np.array([[4, 0, 4]]))[0][0, :, 0], np.eye(5)[:, [4, 0, 4]])
    with pytest.raises(gm.DataError, match="0 to 4"):
        frame.targets(np.array([[5, 0, 0]]))


def test_channels_that_come_last_change_only_the_order_of_the_rows():
    layers = (tokenwise(4), "relu", tokenwise(5), "relu")
    first, last = (
        gm.present_potential(gm.architecture(net).to_module(seed=0))
        for net in (sequence([2, 3], *layers), sequence([3, 2], rearrange(2, 3, order=[1, 0]), *layers))
    )
    assert (last.excess, last.pairs) == (first.excess, first.pairs)
    x = np.arange(6.0).reshape(1, 3, 2)
    np.testing.assert_array_equal(last.frame().targets(x)[0][:, :, 0], x.mT)


def test_an_input_of_both_ids_and_numbers_is_refused():
    table = ("embedding", {"vocabulary": 3, "channels": 1})
    net = sequence([2], table, "flatten", linear(2, **{"in": ["input"]}), reading("add", "n1", "n2"), "relu")
    with pytest.raises(gm.UnsupportedError, match=r"'n0'.*'n2'"):
        gm.min_potential(net)


def test_a_users_encoder_is_read_from_an_example():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True, norm_first=True)
    model = nn.Sequential(nn.Embedding(5, 4), layer).double()
    for weight in model.parameters():
        nn.init.normal_(weight)
    value = layer.self_attn.in_proj_weight[8:] * layer.norm1.weight
    up = layer.linear1.weight
    out = layer.self_attn.out_proj.weight * layer.norm2.weight[:, None]
    frame = torch.block_diag(model[0].weight, torch.eye(14, dtype=torch.float64))
    frame[5:9, :4], frame[9:13, :4], frame[9:13, 4:8], frame[13:, 8:12] = -value, -torch.eye(4), -out, -up
    found = gm.present_potential(model, example=torch.tensor([[0, 1, 2], [4, 4, 3]]))
    assert found.excess == pytest.approx(3 * explicit_excess(frame).item(), rel=1e-10)


@pytest.mark.parametrize("prepare", [lambda x: x / 255, lambda x: (x - 0.5).flatten(1) * 2])
def test_an_image_may_be_rescaled_before_its_channels_go_first(prepare):
    class Net(nn.Sequential):
        def forward(self, x):
            if self.last:
                return super().forward(prepare(x).view(-1, 6, 6, 3).permute(0, 3, 1, 2))
            return super().forward(prepare(x).view(-1, 3, 6, 6))

    torch.manual_seed(0)
    net, found, scores = Net(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU()), [], []
    for net.last, shape in ((False, (3, 6, 6)), (True, (6, 6, 3))):
        found.append(gm.present_potential(net, shape))
        scores.append(gm.forecast(found[-1].network).value)
    assert found[1].frame().layout.separable  # or its Gram would be formed in full
    assert (found[1].excess, found[1].pairs, scores[1]) == (found[0].excess, found[0].pairs, scores[0])
    x = np.arange(108.0).reshape(1, 6, 6, 3)
    np.testing.assert_array_equal(found[1].frame().targets(x)[0], x.transpose(0, 3, 1, 2))
