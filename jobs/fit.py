import sys

from fewshot.cli import main

if __name__ == "__main__":
    sys.exit(main(["fit", *sys.argv[1:]]))
