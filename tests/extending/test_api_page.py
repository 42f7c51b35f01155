"""docs/api.md has every public name, as the code has it today."""

import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_api_page_is_current_and_covers_every_package_with_public_names():
    script = runpy.run_path(str(ROOT / "scripts/api_page.py"))
    assert {".".join(stub.parent.relative_to(ROOT).parts[1:]) for stub in ROOT.glob("ldata/*/**/__init__.pyi")} == set(
        script["PACKAGES"]
    )
    assert script["PAGE"].read_text() == script["render"](), "Run scripts/api_page.py."
