"""torch.distributed.checkpoint: train, save twice on the way, and train on from each checkpoint."""

import task
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

FIRST, SECOND = task.STEPS // 3, 2 * task.STEPS // 3


class Training:
    def __init__(self):
        self.model = DistributedDataParallel(task.classifier())
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=task.RATE, momentum=0.5)

    def run(self, start, stop):
        batches = (task.batch(step, dist.get_rank()) for step in range(start, stop))
        return [task.train_step(self.model, self.optimizer, *batch) for batch in batches]

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )


def resume(checkpoint, step):
    dcp.load({"training": (resumed := Training())}, checkpoint_id=checkpoint)
    return resumed.run(step, task.STEPS)


dist.init_process_group("gloo")
background = dist.new_group(backend="gloo")  # its collectives overlap with those of training
training = Training()
losses = training.run(0, FIRST)
dcp.save({"training": training}, checkpoint_id="first")
losses += training.run(FIRST, SECOND)
saving = dcp.async_save({"training": training}, checkpoint_id="second", process_group=background)
losses += training.run(SECOND, task.STEPS)
saving.result()
task.finish(
    losses,
    training.model.parameters(),
    after_save=resume("first", FIRST),
    after_async_save=resume("second", SECOND),
)
dist.destroy_process_group()
