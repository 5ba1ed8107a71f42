"""Entry point of `python -m grouplearn`."""

from grouplearn.cli.main import main

if __name__ == "__main__":
    main()
