"""`python -m bcn_keras`, or `bcn-keras`: lists the commands, or runs one."""

import runpy
import sys

from bcn_keras.cli.reference import COMMANDS, summary


def main() -> None:
    """Runs the command that the first argument names, or lists the commands."""
    name = sys.argv.pop(1).replace("-", "_") if sys.argv[1:] else "help"
    if name in COMMANDS:
        runpy.run_module(f"bcn_keras.{name}", run_name="__main__")
        return
    if name.strip("_") not in ("help", "h"):
        sys.exit(f"Error: {name} is not a command. Choose from: {', '.join(COMMANDS)}.")
    print("Usage: bcn-keras COMMAND --flag=value ...   (COMMAND --help lists its flags)\n")
    print("\n".join(f"  {name:<11} {summary(name)[0]}" for name in COMMANDS))


if __name__ == "__main__":
    main()
