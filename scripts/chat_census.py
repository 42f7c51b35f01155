"""Labels eight chats under every template in a folder, and lists those with a fault. The default folder is TRL's.

    .venv/bin/python scripts/chat_census.py [FOLDER ...] [--show NAME]

Where a template has a `_training` twin, the labels are also compared with that one's assistant mask. A template's
special tokens are guessed from its text, so read one before believing a fault.
"""

import argparse
import contextlib
import io
import os
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import ldata
from tests import chat_templates as census


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path, default=[census.TRL_TEMPLATES])
    parser.add_argument("--show", metavar="NAME", help="print the sequences under that one template")
    arguments = parser.parse_args()
    paths = [path for folder in arguments.folders for path in sorted(folder.glob("*.jinja"))]
    paths = [path for path in paths if not path.stem.endswith("_training") and arguments.show in (None, path.stem)]

    verdicts: Counter[str] = Counter()
    differences = defaultdict(list)
    compared = 0
    for path in paths:
        tokenizer = census.byte_tokenizer(path.read_text(encoding="utf-8"))
        wrapped = ldata.Tokenizer(tokenizer)
        twin = path.with_stem(f"{path.stem}_training")
        faults = {}
        labelled_count = 0
        for name, messages in census.CHATS.items():
            row = census.row_of(messages)
            with contextlib.redirect_stderr(io.StringIO()):  # a progress bar for each chat
                module, texts = census.labelled(wrapped, row)
            labelled_count += texts is not None
            if arguments.show:
                print(name, *[f"  {text[-700:]!r}" for text in texts or ()], sep="\n")
            if found := census.faults_of(tokenizer, row, module, texts):
                faults[name] = found
            if twin.exists() and texts:
                kinds = census.difference_from_mask(tokenizer, twin.read_text(encoding="utf-8"), row, texts)
                if kinds is not None:
                    compared += 1
                    for kind in kinds or ["equal"]:
                        differences[kind].append(path.stem)
        verdict = "faulty" if faults else "right" if labelled_count else "refused by transformers too"
        verdicts[verdict] += 1
        if verdict != "right":
            print(path.stem, faults or verdict, flush=True)

    for kind, names in differences.items():
        print(f"{len(names)} chats: {kind} ({', '.join(dict.fromkeys(names))})")
    print(f"{compared} chats are compared with a twin")
    print(f"Of {len(paths)} templates: {dict(verdicts)}")
    return 1 if verdicts["faulty"] else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LDATA_CACHE"] = cache
        sys.exit(main())
