"""Write a few layers of a real upload with generated weights, in a form that llama.cpp can convert too."""

import argparse
import json
from pathlib import Path

from candelabra import hub
from testkit.server.process import SMOL
from testkit.small_models import targets


def write_tokenizer(folder: Path, size: int) -> None:
    """SmolLM2's, filled up so that whichever token is drawn has a text for the client to time."""
    source = Path(hub.download(SMOL))
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab |= {f"filler{token}": token for token in range(len(vocab), size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = json.loads((source / "tokenizer_config.json").read_text())
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "upload", type=Path, help="one of the folders that `python -m testkit.configs` writes"
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, default=8)
    args = parser.parse_args()
    args.out.mkdir()
    targets.write(args.upload, args.out, args.layers)
    write_tokenizer(args.out, targets.config_json(args.upload)["text_config"]["vocab_size"])


if __name__ == "__main__":
    main()
