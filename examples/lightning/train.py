"""Tell two spirals apart, with Hydra and Lightning.

python train.py lr=0.003 trainer.max_epochs=20
"""

from pathlib import Path

import hydra
import lightning as L
import torch
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import DictConfig
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def spirals(samples: int) -> TensorDataset:
    labels = torch.randint(2, (samples,))
    radius = torch.rand(samples)
    angle = 5 * radius + torch.pi * labels
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    return TensorDataset(points + 0.02 * torch.randn(samples, 2), labels)


class Classifier(L.LightningModule):
    def __init__(self, width: int, dropout: float, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(
            nn.Linear(2, width),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, 2),
        )

    def measure(self, batch: list[torch.Tensor], stage: str) -> torch.Tensor:
        points, labels = batch
        logits = self.layers(points)
        loss = nn.functional.cross_entropy(logits, labels)
        accuracy = (logits.argmax(1) == labels).float().mean()
        metrics = {f"{stage}_loss": loss, f"{stage}_accuracy": accuracy}
        self.log_dict(metrics, on_epoch=True, sync_dist=True)
        return loss

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.measure(batch, "train")

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.measure(batch, "val")

    def test_step(self, batch: list[torch.Tensor]) -> None:
        self.measure(batch, "test")

    def configure_optimizers(self) -> tuple[list, list]:
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> float:
    L.seed_everything(cfg.seed)
    output = Path(HydraConfig.get().runtime.output_dir)
    train, valid, test = (
        DataLoader(
            spirals(cfg.data.samples),
            cfg.data.batch_size,
            shuffle=is_training,
            num_workers=cfg.data.workers,
        )
        for is_training in (True, False, False)
    )
    model = Classifier(cfg.model.width, cfg.model.dropout, cfg.lr)
    best = ModelCheckpoint(monitor="val_loss")
    trainer = L.Trainer(default_root_dir=output, callbacks=[best], **cfg.trainer)
    trainer.fit(model, train, valid)
    trainer.save_checkpoint(output / "final.ckpt")
    trainer.test(model, test, ckpt_path="best")
    return best.best_model_score.item()


if __name__ == "__main__":
    main()
