"""python -m trainers.teacher --config configs/california.yaml"""

import json
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import joblib
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from sklearn import compose, ensemble, pipeline, preprocessing
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import xai_torch as xt
from trainers.experiment import Experiment, Split, main
from trainers.run import warm_then_cool

# On real tables, longer runs fit noise. A noiseless function gains from them.
_BATCH, _EPOCHS, _MOST_STEPS = 256, 60, 1500


class MLP(pl.LightningModule):
    """A ReLU net over encoded rows.

    Args:
        levels: Each column's number of levels; 0 for a number.
        means, scales: Of each column, and last of the label.
        classes: 0 for regression.
    """

    def __init__(
        self,
        levels: list[int],
        means: list[float],
        scales: list[float],
        classes: int,
        hidden: Sequence[int],
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.levels, self.means, self.scales, self.classes = levels, means, scales, classes
        widths = [2 * len(levels) + sum(levels), *hidden]
        layers = [layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), nn.ReLU())]
        self.layers = nn.Sequential(*layers, nn.Linear(hidden[-1], classes if classes > 2 else 1))

    def forward(self, rows: Tensor) -> Tensor:
        numbers = (rows - rows.new_tensor(self.means[:-1])) / rows.new_tensor(self.scales[:-1])
        # A category's code is no quantity, and a missing value counts as the mean with a flag.
        numbers = numbers.masked_fill(rows.isnan() | (rows.new_tensor(self.levels) > 0), 0.0)
        flags = [
            rows[:, j, None] == torch.arange(n, device=rows.device)
            for j, n in enumerate(self.levels)
            if n
        ]
        raw: Tensor = self.layers(torch.cat([numbers, rows.isnan(), *flags], 1))
        return raw if self.classes else self.means[-1] + self.scales[-1] * raw

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        raw, y = self(batch[0]), batch[1]
        if self.classes > 2:
            loss = functional.cross_entropy(raw, y.long())
        elif self.classes:
            loss = functional.binary_cross_entropy_with_logits(raw[:, 0], y)
        else:
            loss = functional.mse_loss(raw[:, 0], y) / self.scales[-1] ** 2
        if self.logger is not None:
            self.log("teacher/loss", loss)
        return loss

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        steps = self.trainer.estimated_stepping_batches
        # Few steps mean few rows, which a high rate would soon learn by heart.
        peak = 5e-3 if steps > 500 else 5e-4
        optimizer = torch.optim.AdamW(self.parameters(), peak, weight_decay=0.05, fused=True)
        return warm_then_cool(optimizer, self.trainer)


def usual_steps(split: Split) -> int:
    return min(_MOST_STEPS, _EPOCHS * -(-len(split.X) // _BATCH))


def train_mlp(split: Split, trainer: pl.Trainer, seed: int, ckpt_path: Path | None = None) -> MLP:
    rows = xt.Schema.infer(split.X).encode(split.X).float()
    y = torch.tensor(split.y.to_numpy()).float()
    cells = torch.column_stack([rows, y])
    means = cells.nanmean(0).nan_to_num(0.0)
    scales = (cells - means).square().nanmean(0).sqrt()
    levels = [
        len(column.cat.categories) if column.dtype == "category" else 0
        for _, column in split.X.items()
    ]
    torch.manual_seed(seed)
    scales = scales.where(scales > 0, 1.0)
    net = MLP(levels, means.tolist(), scales.tolist(), len(split.classes or ()), [128, 128, 64])
    # Each process of a DDP run draws its own batches, and takes each from the tensors in one step.
    order = RandomSampler(rows, generator=torch.Generator().manual_seed(seed + trainer.global_rank))
    batches = DataLoader(
        TensorDataset(rows, y), sampler=BatchSampler(order, _BATCH, False), batch_size=None
    )
    trainer.fit(net, batches, ckpt_path=ckpt_path)
    return net.eval()


def train_trees(kind: str, split: Split, seed: int) -> Any:
    task = "Regressor" if split.classes is None else "Classifier"
    if kind == "xgboost":
        import xgboost  # Only this teacher needs it

        options = {
            "max_depth": 6,
            "learning_rate": 0.1,
            "enable_categorical": True,
            "random_state": seed,
        }
        return getattr(xgboost, f"XGB{task}")(n_estimators=300, **options).fit(split.X, split.y)
    forest = getattr(ensemble, f"RandomForest{task}")(
        100, min_samples_leaf=5, max_features=0.5, random_state=seed
    )
    codes = preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    text = split.X.select_dtypes("category").columns.tolist()
    steps = compose.make_column_transformer((codes, text), remainder="passthrough")
    return pipeline.make_pipeline(steps, forest.set_params(n_jobs=-1)).fit(split.X, split.y)


def boxed(teacher: Any, split: Split, device: str | torch.device | None = None) -> xt.BlackBox:
    output = ("value" if split.classes is None else "logit") if isinstance(teacher, MLP) else None
    return xt.wrap(teacher, split.X, output=output, classes=split.classes, device=device)


def teacher_score(box: xt.BlackBox, split: Split) -> tuple[str, float]:
    with torch.no_grad():
        return split.score(box(box.schema.encode(split.X_test)).cpu().numpy())


def saved_file(experiment: Experiment) -> Path:
    suffix = "ckpt" if experiment.teacher == "mlp" else "joblib"
    return Path(experiment.out, "teacher", f"{experiment.teacher}.{suffix}")


def load(experiment: Experiment) -> Any:
    path = saved_file(experiment)
    if not path.exists():
        raise xt.InputError(
            f"There is no teacher {path}. Run trainers.teacher with the same options first."
        )
    for name, value in json.loads(path.with_suffix(".json").read_text()).items():
        if value != experiment.origin[name]:
            raise xt.InputError(
                f"{path} was trained with --{name} {value}. Pass the same, or run "
                "trainers.teacher again."
            )
    if experiment.teacher == "mlp":
        return MLP.load_from_checkpoint(path, map_location="cpu")
    return joblib.load(path)


def run(experiment: Experiment) -> None:
    """Train a black box for trainers.nim to distil."""
    split, path = experiment.split(), saved_file(experiment)
    if experiment.teacher == "mlp":
        steps = experiment.steps or usual_steps(split)
        trainer = experiment.lightning(
            "teacher", max_steps=steps, use_distributed_sampler=False, log_every_n_steps=1
        )
        teacher = train_mlp(split, trainer, experiment.seed, experiment.resumed("teacher"))
        trainer.save_checkpoint(path)
        if not trainer.is_global_zero:
            return
    else:
        teacher = train_trees(experiment.teacher, split, experiment.seed)
        path.parent.mkdir(parents=True, exist_ok=True)
        joblib.dump(teacher, path)
    path.with_suffix(".json").write_text(json.dumps(experiment.origin))
    measure, score = teacher_score(boxed(teacher, split), split)
    print(f"{experiment.data}: the teacher's test {measure} is {score:.3f}. Saved {path}.")


if __name__ == "__main__":
    main(run)
