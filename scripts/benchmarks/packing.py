"""How full whole-row packs are, and the CPU time to pack a million rows with the same lengths.

usage: python scripts/benchmarks/packing.py FILE [OVERRIDE ...]
"""

import json
import sys
import tempfile
import time

import numpy as np

import ldata
from ldata.sampling.packing import pack_whole_rows

ROWS, SIZE = 10**6, 1024


def main(path: str, *overrides: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        settings = [f'data.source.path="{path}"', f'data.cache_dir="{cache}"', "data/split=none"]
        settings += [f"data.max_length={SIZE}", *overrides]
        report = ldata.from_config("instruct", ["data/collator=packed", *settings]).report()
        loader = ldata.from_config("instruct", settings).train_dataloader()
        lengths = np.concatenate([batch["attention_mask"].sum(dim=1) for batch in loader])
    many = np.random.default_rng(0).choice(lengths, ROWS)
    start = time.process_time()
    packs = pack_whole_rows(np.arange(ROWS), many, SIZE)
    million = {"cpu_s": round(time.process_time() - start, 2), "fill": round(packs.tokens.mean() / SIZE, 4)}
    print(json.dumps({"rows": len(lengths), "packs": report["packs"], "fill": report["pack_fill"], "million": million}))


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
