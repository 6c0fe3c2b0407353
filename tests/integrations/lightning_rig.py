"""A ``LightningModule`` around a transformers model, for either of Lightning's packages."""

import lightning.pytorch
import pytorch_lightning
import torch
from framework_rig import collate, seed_all
from torch.utils.data import DataLoader


class Recipe:
    """The methods of the module. It notes what Lightning's hooks are shown."""

    def __init__(self, model, sgd=False):
        super().__init__()
        self.model = model.train()
        self.sgd = sgd
        self.seen = []

    def training_step(self, batch, batch_idx):
        output = self.model(**batch)
        rows = len(batch["labels"])
        self.log("loss", output.loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=rows)
        self.log_dict({"rows": float(rows)}, on_step=False, on_epoch=True, reduce_fx="sum")
        return {"loss": output.loss, "logits": output.logits}

    def validation_step(self, batch, batch_idx):
        output = self.model(**batch)
        self.validation_dtype = output.logits.dtype
        self.log("valid_loss", output.loss, batch_size=1)

    def on_after_backward(self):
        self.seen.append(("after backward", self.gradient_norm()))

    def on_before_optimizer_step(self, optimizer):
        self.seen.append(("before step", self.gradient_norm()))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if outputs:
            self.seen.append(("end", outputs["loss"].item(), len(outputs["logits"])))

    def gradient_norm(self):
        gradients = [p.grad for p in self.parameters() if p.grad is not None]
        return torch.nn.utils.get_total_norm(gradients).item()

    def configure_optimizers(self):
        if self.sgd:
            return torch.optim.SGD(self.parameters(), lr=0.01)
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Module(Recipe, lightning.pytorch.LightningModule):
    pass


class OldModule(Recipe, pytorch_lightning.LightningModule):
    pass


def fit(module, examples, *callbacks, batch_size=2, shuffle=True, checkpoint=None, **settings):
    """Train a module, with validation, and return the Trainer."""
    package = pytorch_lightning if isinstance(module, OldModule) else lightning.pytorch
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 2,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    trainer = package.Trainer(callbacks=list(callbacks), **defaults | settings)
    seed_all(5)
    train = DataLoader(examples, batch_size, shuffle=shuffle, collate_fn=collate)
    valid = DataLoader(examples[:1], collate_fn=collate)
    trainer.fit(module, train, valid, ckpt_path=checkpoint)
    return trainer
