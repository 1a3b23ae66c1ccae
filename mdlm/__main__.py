"""`mdlm <command>` is `python -m mdlm.<command>`."""

import runpy
import sys

from mdlm import __version__

COMMANDS = {
    "train": "train a model, or continue a run",
    "sample": "generate text with a trained model",
    "evaluate": "measure a trained model",
    "prepare": "tokenise text or chat into shards",
    "puzzles": "write Sudoku or Countdown puzzles, for reinforcement learning",
    "export": "write a model for release, also for transformers",
    "bench": "time a training step",
    "jobs": "train on a machine rented from Hugging Face",
    "report": "compare the arms of a sweep",
    "dashboard": "create the wandb dashboard",
}


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    usage = "usage: mdlm COMMAND [key=value ...]\n\n"
    usage += "".join(f"  {command:10}{summary}\n" for command, summary in COMMANDS.items())
    usage += "\nmdlm COMMAND --help shows examples."
    if name in COMMANDS:
        del sys.argv[1]
        runpy.run_module(f"mdlm.{name}", run_name="__main__", alter_sys=True)
    elif name in ("--help", "-h", "--version"):
        print(__version__ if name == "--version" else usage)
    else:
        from mdlm.errors import did_you_mean

        raise SystemExit(f"error: {name} is not a command. {did_you_mean(name, COMMANDS)}")


if __name__ == "__main__":
    main()
