"""Entry point of `python -m grouplearn.export`."""

from grouplearn.cli.export import main

if __name__ == "__main__":
    main()
