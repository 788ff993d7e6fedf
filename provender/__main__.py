"""Runs the command line as `python -m provender`."""

from provender.cli import main

if __name__ == "__main__":
  main.main()
