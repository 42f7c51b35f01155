"""A virtual environment for each peer."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

_CONSTRAINTS = Path(__file__).resolve().parents[3] / "constraints.txt"
_SECONDS_TO_INSTALL = 900
_TORCH = "torch==2.13.0"
_HUGGING_FACE = ["transformers==5.27.1", "datasets==5.2.0", "accelerate==1.16.0"]

# The arguments of each `pip install`. LitData goes without torchvision, which text does not need and which would
# bring another torch.
_INSTALLS = {
    "transformers": [[_TORCH, *_HUGGING_FACE]],
    "sentence-transformers": [[_TORCH, *_HUGGING_FACE, "sentence-transformers==6.3.0"]],
    "trl": [[_TORCH, *_HUGGING_FACE, "trl==1.20.0"]],
    "FlagEmbedding": [[_TORCH, *_HUGGING_FACE, "FlagEmbedding==1.4.2"]],
    "litdata": [
        [_TORCH, *_HUGGING_FACE, "lightning-utilities", "boto3", "requests", "tifffile", "obstore"],
        ["--no-deps", "litdata==0.2.76"],
    ],
}


def python_of(library: str, root: Path) -> Path:
    """The interpreter that runs a library's sides. A peer is installed on first use.

    Its environment sees this one's packages behind its own. So pip adds only what is missing or pinned otherwise, and
    both sides run on one build of torch.
    """
    if library not in _INSTALLS:
        return Path(sys.executable)
    folder, shared = root / library, sysconfig.get_path("purelib")
    python, stamp = folder / "bin" / "python", folder / "installed"
    wanted = f"{_INSTALLS[library]}\n{shared}\n{_CONSTRAINTS.read_text()}"
    if stamp.exists() and stamp.read_text() == wanted:
        return python

    print(f"Installing {library} into {folder}", file=sys.stderr)
    venv.create(folder, symlinks=True, with_pip=True)
    Path(sysconfig.get_path("purelib", "venv", {"base": folder}), "shared.pth").write_text(f"{shared}\n")
    for arguments in _INSTALLS[library]:
        command = [python, "-m", "pip", "install", "--constraint", _CONSTRAINTS, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS_TO_INSTALL)
        if done.returncode:
            sys.exit(f"{done.stderr}\nCould not install {library}. Leave its comparison out with --only.")
    stamp.write_text(wanted)
    return python
