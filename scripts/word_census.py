"""Checks over all of Unicode that remembered words give the ids, offsets and words of the whole text.

    python scripts/word_census.py [KIND_OR_MODEL ...]

Each code point is put on both sides of every kind of boundary. A name is one of the tests' kinds of tokenizer, which
are the default, or a Hub id or a folder. A tokenizer takes a few minutes.
"""

import argparse
import sys
import unicodedata
from pathlib import Path

import ldata

sys.path.insert(0, str(Path(__file__).parents[1]))
from ldata.text.boundaries import TEXT_START
from tests.text.tokenizer_kinds import KINDS, by_words, differing, tokenizer_of

CONTEXT = "{0} a{0} {0}a,{0}\n{0} b\n {0}中{0}"
TEXTS_AT_ONCE = 4096


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(KINDS))
    parser.add_argument("--assigned", action="store_true", help="leaves out unassigned and private code points")
    given = parser.parse_args()
    left_out = ("Cs", "Cn", "Co") if given.assigned else ("Cs",)
    characters = [each for each in map(chr, range(sys.maxunicode + 1)) if unicodedata.category(each) not in left_out]
    texts = [CONTEXT.format(each) for each in characters if each != TEXT_START]
    status = 0
    for name in given.names:
        tokenizer = tokenizer_of(name) if name in KINDS else ldata.Tokenizer(name)
        if by_words(tokenizer, ["a b"]) is None:
            print(f"{name}: its words are not remembered")
            continue
        wrong = []
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            wrong += differing(tokenizer, texts[start : start + TEXTS_AT_ONCE])
        print(f"{name}: {len(wrong):,} of {len(texts):,} texts differ", *map(ascii, wrong[:3]), flush=True)
        if wrong:
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
