"""The `torchtpu` command."""

import argparse
import sys

from torchtpu._commands import cache, doctor, plan, run


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torchtpu")
    commands = parser.add_subparsers(required=True, dest="command")
    for name, module in {"run": run, "doctor": doctor, "plan": plan, "cache": cache}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except (RuntimeError, OSError) as error:
        parser.exit(2, f"torchtpu: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
