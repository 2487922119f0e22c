"""A callback for every Trainer of Hugging Face's, which saves its optimizer from one rank."""

from __future__ import annotations

import sys
from typing import Any

from transformers import TrainerCallback

from switchsum.adaptive.integrations.models import models


class SwitchsumCallback(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop:
            models.finish()  # before the last checkpoint, and before the best one is loaded
        elif control.should_evaluate or control.should_save:
            models.unite()

    on_epoch_end = on_step_end

    def on_train_end(self, *_: Any, **__: Any) -> None:
        models.finish()


def install() -> None:
    sys.modules["transformers.trainer"].DEFAULT_CALLBACKS.append(SwitchsumCallback)
