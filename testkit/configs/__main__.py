"""Write a folder for each real Qwen upload, with its config.json and a table of its tensors."""

import argparse
from pathlib import Path

from testkit.configs.uploads import UPLOADS, write_uploads

parser = argparse.ArgumentParser(prog="python -m testkit.configs", description=__doc__)
parser.add_argument("folder", type=Path)
root = write_uploads(parser.parse_args().folder)
print(*(root / name for name in UPLOADS), sep="\n")
