"""Stock training wrappers end with the weights that they get on Gloo."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import switchsum
from tests.support.sums import digest, values


class Net(nn.Module):
    def __init__(self, spare):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(32, 256), nn.BatchNorm1d(256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh()
        )
        self.head = nn.Linear(256, 4)
        self.spare = nn.Linear(256, 256) if spare else None

    def forward(self, x, detour=False):
        hidden = self.body(x)
        return self.head(self.spare(hidden) if detour else hidden)


def add_hook(model, group, name):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    if name == "powersgd":
        state = powerSGD_hook.PowerSGDState(group, 2, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif name == "builtin_fp16":
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    elif name.endswith("_hook"):
        model.register_comm_hook(group, getattr(default_hooks, name))


def train(rank, group, feature):
    torch.manual_seed(rank)  # DDP must make the weights equal
    net = Net(spare=feature in ("unused", "static_graph"))
    model = DistributedDataParallel(
        net,
        process_group=group,
        bucket_cap_mb=100 if feature == "powersgd" and group is not None else 0.1,
        find_unused_parameters=feature == "unused",
        static_graph=feature == "static_graph",
        gradient_as_bucket_view=feature == "bucket_view",
    )
    add_hook(model, group, feature)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", enabled=feature == "scaler")
    steps = 6 + 2 * rank * (feature == "join")
    batches = [values(rank, 8 * 32, step).view(8, 32) for step in range(steps)]
    if feature == "workers":
        batches = torch.utils.data.DataLoader(
            batches, None, num_workers=2, multiprocessing_context="fork"
        )
    with model.join() if feature == "join" else contextlib.nullcontext():
        for step, x in enumerate(batches):
            accumulate = feature == "no_sync" and step % 2 == 0
            with model.no_sync() if accumulate else contextlib.nullcontext():
                loss = (model(x, feature == "unused" and step % 3 == rank) - 1).square().mean()
                overflow = feature == "scaler" and (step, rank) == (2, 1)
                scaler.scale(loss * (1e38 if overflow else 1)).backward()
            if not accumulate:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    assert feature != "scaler" or scaler.get_scale() == 2**15
    return nn.utils.parameters_to_vector(net.parameters())


def beside_gloo(rank, features):
    gloo, digests = dist.new_group(backend="gloo"), []
    for feature in features:
        ours = train(rank, None, feature)
        # PowerSGD is safe on Gloo with one bucket only, which makes it another approximation.
        tolerance = {"powersgd": 0.05}.get(feature, 2e-3 if "16" in feature else 1e-5)
        difference = (ours - train(rank, gloo, feature)).abs().max()
        assert difference < tolerance, (feature, difference)
        digests.append(digest(ours))
    return tuple(digests), switchsum.stats()["path"]


@pytest.mark.parametrize(
    "features",
    [
        ["plain", "unused", "no_sync", "static_graph", "bucket_view", "join", "scaler", "workers"],
        ["allreduce_hook", "fp16_compress_hook", "builtin_fp16", "powersgd"],
    ],
    ids=["options", "hooks"],
)
def test_ddp(crew, features):
    ((_, path),) = set(crew.run(beside_gloo, [2, 1], features))
    assert path == "switch"


def sharded(rank, shape):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(32, 255), nn.Tanh(), nn.Linear(255, 128))

    def fit(model, ranks):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            x = torch.cat([values(r, 8 * 32, step).view(8, 32) for r in ranks])
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    model, alone = build(), build()
    for part in model[0], model[2], model:
        fully_shard(part, mesh=mesh)
    fit(model, [rank])
    fit(alone, range(dist.get_world_size()))
    for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), expected)
    return switchsum.stats()["bytes"]["switch"]


def test_fsdp2_and_hsdp(crew):
    shard_bytes = 3 * 4 * 255 * (32 + 128) // 2
    assert min(crew.run(sharded, [1, 1, 1, 1], (4,))) > 2 * shard_bytes
    assert min(crew.run(sharded, [1, 1, 1, 1], (2, 2))) > shard_bytes
