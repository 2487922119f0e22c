"""BlockMasking under what scripts and frameworks do with a plain model."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import switchsum
from tests.support.learning import fingerprint, small_net, take_step
from tests.switchsum.masking import released


def test_parameters_are_the_weights_and_nothing_else():
    plain = copy.deepcopy(net := nn.Sequential(nn.Linear(37, 21), nn.Linear(21, 24)).double())
    switchsum.BlockMasking(net, block=8)
    net(torch.ones(37).double())
    assert [name for name, _ in net.named_parameters()] == list(plain.state_dict())
    assert not list(net.buffers())
    for ours, theirs in zip(net.parameters(), plain.parameters(), strict=True):
        assert ours.flatten().sort().values.equal(theirs.flatten().sort().values)
    net.requires_grad_(False).requires_grad_(True)


def test_a_frozen_layer_keeps_its_weights_and_its_mask():
    optimizer = torch.optim.AdamW((net := small_net()).parameters(), 0.01)
    switchsum.BlockMasking(net, optimizer, block=4, every=2, regrow=0.5)
    take_step(net, optimizer, 0, 0)
    before = fingerprint(net[0].requires_grad_(False).weight), fingerprint(net[3].weight)
    for step in range(6):
        take_step(net, optimizer, 0, step)
    assert fingerprint(net[0].weight) == before[0]
    assert fingerprint(net[3].weight) != before[1]


def test_an_optimizer_that_comes_later_is_found_with_its_loaded_state():
    ends = []
    for given in True, False:
        net = small_net()
        optimizer = torch.optim.AdamW(net.parameters(), 0.01)
        take_step(net, optimizer, 0, 0)
        saved = copy.deepcopy(optimizer.state_dict())
        switchsum.BlockMasking(net, optimizer if given else None, block=3, every=2, regrow=0.3)
        if not given:
            (optimizer := torch.optim.AdamW(net.parameters())).load_state_dict(saved)
        for step in range(7):
            take_step(net, optimizer, 0, step)
        ends.append(fingerprint([net.state_dict(), optimizer.state_dict()]))
    assert ends[0] == ends[1]


def test_an_unfit_optimizer_is_refused_at_its_first_step():
    switchsum.BlockMasking(net := small_net(), block=4)
    with pytest.raises(ValueError, match="Adafactor does not update weights one by one"):
        take_step(net, torch.optim.Adafactor(net.parameters()), 0, 0)


def test_gpt2s_layers_are_masked():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 32, "n_layer": 2, "n_head": 2}
    net = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    count, masking = net.num_parameters(), switchsum.BlockMasking(net, block=8)
    assert (len(masking.masks()), net.num_parameters()) == (8, count)
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(net(tokens).logits, copy.deepcopy(net)(tokens).logits)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "options", [{"block": 8}, {"block": 7, "warmup": 2, "masked_backward": False}]
)
def test_one_compiled_graph_follows_every_mask(backend, options):
    torch.compiler.reset()
    ends, x = [], torch.randn(2, 5, 24, generator=torch.Generator().manual_seed(0))
    for compiled in False, True:
        torch.manual_seed(0)
        net = nn.TransformerEncoderLayer(24, 2, 40, 0.0, batch_first=True)
        optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9)
        masking = switchsum.BlockMasking(net, optimizer, every=2, regrow=0.5, **options)
        model = torch.compile(net, backend=backend, fullgraph=True) if compiled else net
        for step in range(7):
            optimizer.zero_grad()
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                model(x).sin().mean().backward()
            optimizer.step()
        ends.append([net.state_dict(), masking.masks()])
    torch.testing.assert_close(*ends)


@pytest.fixture
def checkpoint():
    """Written by `released.py`, with switchsum at commit 37b1172."""
    return torch.load(Path(released.__file__).with_name("version-1.pt"))


def resumed(model, state, schedule):
    net, optimizer, masking = released.build(seed=1)
    net.load_state_dict(model)
    optimizer.load_state_dict(state)
    masking.load_state_dict(schedule)
    return net, optimizer, masking


def test_a_checkpoint_of_version_1_opens_whole_and_resumes(checkpoint):
    net, optimizer, masking = resumed(*(saved := copy.deepcopy(checkpoint["saved"])))
    assert "in_proj_weight: left out: dense in the checkpoint" in str(masking)
    ours = [net.state_dict(), optimizer.state_dict(), masking.state_dict()]
    assert fingerprint([*ours[:2], ours[2]["layers"]]) == fingerprint(
        [*saved[:2], saved[2]["layers"]]
    )
    again = resumed(*copy.deepcopy(ours))
    for each in (net, optimizer), again[:2]:
        released.train(*each, released.AFTER)
    assert fingerprint(net.state_dict()) == fingerprint(again[0].state_dict())
    # Another processor's kernels may round differently from those that wrote the file.
    same_kernels = fingerprint(released.probe()) == fingerprint(checkpoint["probe"])
    tolerance = {"rtol": 0, "atol": 0} if same_kernels else {}
    torch.testing.assert_close(net.state_dict(), checkpoint["continued"], **tolerance)
