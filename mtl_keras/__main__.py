"""`python -m mtl_keras demo` and `python -m mtl_keras diagrams`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import keras

import mtl_keras as mtl
from mtl_keras.plot.gallery import write_gallery


def demo(folder: Path, epochs: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    keras.utils.set_random_seed(0)
    data = mtl.datasets.multi_digits()
    pixels = keras.layers.Flatten(name="pixels")(keras.Input(data.train.x.shape[1:], name="image"))
    model = mtl.models.mmoe(pixels, data.tasks, expert_units=128, tower_units=64)
    model.compile(keras.optimizers.Adam(3e-3), balancer=mtl.balancers.GradNorm())

    print("Training an MMoE with GradNorm to read two overlaid digits.")
    history = model.fit(*data.train, batch_size=64, epochs=epochs, validation_data=data.validation)
    scores = model.evaluate(*data.test, verbose=0, return_dict=True)
    print()
    for task in data.tasks:
        print(
            f"{task.name}: test {task.main_metric} {scores[f'{task.name}_{task.main_metric}']:.3f}"
        )

    mtl.plot.architecture(model, folder / "architecture.png")
    mtl.plot.history(history, folder / "history.png")
    model.save(folder / "model.keras")
    print(f"Wrote architecture.png, history.png and model.keras to {folder.resolve()}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m mtl_keras", description=mtl.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    training = commands.add_parser("demo", help="train a small model, and draw and save it")
    training.add_argument("--epochs", type=int, default=8, help="default: %(default)s")
    drawing = commands.add_parser("diagrams", help="draw every architecture")
    for command, default in ((training, "mtl_keras_demo"), (drawing, "plots")):
        command.add_argument(
            "--output",
            type=Path,
            default=Path(default),
            help="the folder to write to (default: %(default)s)",
        )
    options = parser.parse_args(arguments)
    if options.output.exists() and not options.output.is_dir():
        parser.error(f"--output must be a folder, but {options.output} is a file")
    if options.command == "diagrams":
        write_gallery(options.output)
        print(f"Wrote the diagrams and their index, README.md, to {options.output.resolve()}")
    elif options.epochs < 1:
        parser.error(f"--epochs must be 1 or more, not {options.epochs}")
    else:
        demo(options.output, options.epochs)


if __name__ == "__main__":
    main()
