"""Entry point of `python -m grouplearn.play`."""

from grouplearn.cli.play import main

if __name__ == "__main__":
    main()
