"""python -m trainers.nim --config configs/california.yaml"""

from pathlib import Path

import xai_torch as xt
from trainers import teacher
from trainers.experiment import Experiment, main


def run(experiment: Experiment) -> None:
    """Screen the terms of the teacher that trainers.teacher saved, and distil it into a NIM."""
    split, model = experiment.split(), teacher.load(experiment)
    trainer = experiment.lightning("nim", max_epochs=1)
    box = teacher.boxed(model, split, trainer.strategy.root_device)
    options = {
        "max_order": experiment.max_order,
        "random_state": experiment.seed,
        **experiment.anova,
    }
    anova = xt.MetaANOVA(box, split.X, **options)
    options = {**({"steps": experiment.steps} if experiment.steps else {}), **experiment.nim}
    nim = anova.fit(
        trainer=trainer, held_out=split.X_test, ckpt_path=experiment.resumed("nim"), **options
    )
    if nim.terms:
        trainer.save_checkpoint(experiment.checkpoint("nim"))
    if not trainer.is_global_zero:
        return
    (folder := Path(experiment.out, "nim")).mkdir(parents=True, exist_ok=True)
    xt.plot(nim).savefig(folder / "shapes.png")
    measure, score = split.score(nim.predict(split.X_test).cpu().numpy())
    print(anova.screen(), nim, sep="\n")
    _, theirs = teacher.teacher_score(box, split)
    print(f"Test {measure} on the labels: {score:.3f}, against the teacher's {theirs:.3f}.")
    print(f"Wrote the checkpoint, shapes.png and a TensorBoard run to {folder}.")


if __name__ == "__main__":
    main(run)
