"""Entry point of `python -m grouplearn.status`."""

from grouplearn.cli.status import main

if __name__ == "__main__":
    main()
