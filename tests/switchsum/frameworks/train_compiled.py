"""torch.compile with Inductor, on a DDP model and on a function that calls a collective."""

import task
import torch
import torch.distributed as dist
from torch import nn
from torch._inductor import metrics
from torch.nn.parallel import DistributedDataParallel


class Classifier(nn.Module):
    """The compiler passes over a model that has only torch's own modules."""

    def __init__(self):
        super().__init__()
        self.net = task.classifier(width=512)

    def forward(self, inputs):
        return self.net(inputs)


@torch.compile(fullgraph=True)
def mean_of_ranks(loss):
    total = loss.clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


dist.init_process_group("gloo")
# With several buckets, the compiler splits the graph at their borders.
model = torch.compile(DistributedDataParallel(Classifier(), bucket_cap_mb=1))
optimizer = torch.optim.SGD(model.parameters(), lr=task.RATE)
losses = [
    task.train_step(model, optimizer, *task.batch(step, dist.get_rank()))
    for step in range(task.STEPS)
]
kernels = metrics.generated_kernel_count
task.finish(mean_of_ranks(torch.tensor(losses)).tolist(), model.parameters(), kernels=kernels)
dist.destroy_process_group()
