"""Build models of the zoo, each into a folder with `model.onnx` and `inputs*.npz`."""

import argparse
from pathlib import Path

from benchmarks.zoo.catalog import MODELS, default_root, model_folder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: every model")
    parser.add_argument("--out", type=Path, metavar="DIR", help=f"default: {default_root()}")
    parser.add_argument("--list", action="store_true", help="list the models and exit")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(MODELS):
        parser.error(f"unknown model: {', '.join(sorted(unknown))} (see --list)")
    for name in arguments.names or MODELS:
        if arguments.list:
            print(f"{name:30}needs torch" if MODELS[name].needs_torch else name)
        else:
            print(model_folder(name, arguments.out))


if __name__ == "__main__":
    main()
